"""What a run says before its long part."""

import keras

from gbn_core.names import BACKBONES, ROBUST_WEIGHTS
from gbn_keras import SharedGate
from gbn_keras.layers.inspection import all_layers, gated_layers
from gbn_keras.methods import Method
from training.recipes import Recipe
from training.runs.budget import Forecast

FROM_TINY_IMAGENET = ("pretrained:tiny-imagenet", "pretrained:cifar10")


def describe_model(recipe: Recipe, classifier: keras.Model, method: Method) -> str:
    name = recipe.model
    if name in BACKBONES:
        source = {None: "ImageNet", "imagenet": "ImageNet", "none": "nothing"}
        name += f" with a stem of stride {recipe.stem_stride}" if recipe.stem_stride else ""
        name += f", {recipe.stages or 4} stages, from {source.get(recipe.weights, recipe.weights)}"
    radii = ", ".join(f"{norm} {radius:.4g}" for norm, radius in recipe.training_radii.items())
    if recipe.robustness != 1:
        radii = f"{recipe.robustness:g} times {radii}"
    shifts = f"shifts of up to {recipe.crop} pixels" if recipe.crop else "no shifts"
    mirroring = "mirroring" if recipe.flip else "no mirroring"
    lines = [
        f"Training {name} ({classifier.count_params():,} weights) with {recipe.method} against "
        f"{radii}; recipe version {recipe.version}.",
        f"{recipe.epochs} epoch(s) in batches of {recipe.batch_size}; {recipe.optimizer} at "
        f"{recipe.learning_rate:g}, {recipe.schedule}; {shifts}, and {mirroring}.",
    ]
    if recipe.method_options.get("dense_l1"):
        lines.append("The l1 steps are dense.")
    if recipe.erase:
        lines.append(f"A random rectangle is erased in {recipe.erase:.0%} of the images.")
    if recipe.weights == ROBUST_WEIGHTS or recipe.model in FROM_TINY_IMAGENET:
        lines.append(
            "The starting weights were trained on Tiny-ImageNet, whose images are for research "
            "only. Check whether those terms bind you."
        )
    if recipe.balance:
        lines.append("Each class is drawn equally often.")
    if (gated := gated_layers(classifier)) and method.tied_share == 1:
        lines.append("The model's gates do not suit this threat, so its branches train as one.")
    elif gated:
        shared = [layer.kind for layer in all_layers(classifier) if isinstance(layer, SharedGate)]
        kinds = sorted({*shared, *(layer.gate_kind for layer in gated if layer.gate_kind)})
        lines.append(f"Gates: {', '.join(kinds) or 'custom'}, on {len(gated)} layer(s).")
    return "\n".join([*lines, method.caveat] if method.caveat else lines)


def describe_forecast(recipe: Recipe, forecast: Forecast) -> str:
    minutes = forecast.seconds(recipe) / 60
    text = f"Estimated time for the whole run: {minutes:.1f} minutes"
    if recipe.suite != "none":
        about = "about " if "examples" in (recipe.to_fit or ()) else ""
        text += f", with `{recipe.suite}` on {about}{forecast.examples(recipe)} test images"
    text += ". Flags override these choices, and config.toml records them."
    if recipe.minutes and minutes > recipe.minutes:
        text += (
            f"\nWarning: the run cannot be cut to {recipe.minutes:g} minute(s). Give more "
            "--minutes, a smaller model or --suite quick, and leave the counts to it."
        )
    return text
