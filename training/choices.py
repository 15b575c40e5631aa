"""The recipe of a run that names its data and no recipe."""

import math
from typing import Any

from export.arguments import import_modules
from export.loading import LoadedModel
from training.cluster import Cluster
from training.data import Data, load_data
from training.data.split import ImageShape
from training.model_data import data_for
from training.recipes import Recipe, overridden, read_recipe
from training.recipes.schema import BACKBONES, is_drawn

# Grey images with shorter sides than this are taken for digits or glyphs.
SMALLEST_GREY_PHOTO = 64
MINUTES = 20.0
# What a CPU and a GPU can afford. The GPU's values have not been tuned.
SIDE = {False: 64, True: 128}
STAGES = {False: 3, True: 4}
FEW_IMAGES = 1000
# Validating an image costs as much as training on it 15 times, which a short run cannot spare.
VALIDATED_PER_MINUTE, FEWEST_VALIDATED, MOST_VALIDATED = 8, 32, 128
# If time allows: enough epochs for this many steps, within these bounds.
STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 1000, 20, 100
ONE_GRADIENT = ("fast", "gbn-fast")

# Tuned on held-out training images, with benchmarks/photo_trial.py.
PHOTOS: dict[str, Any] = {
    "method": "gbn-fast",
    "learning_rate": 0.008,
    "weight_decay": 0.05,
    "schedule": "one-cycle",
    "flip": True,
    "examples": 300,
}
# Adam's rate and decay would not suit it. These are the usual ones, and have not been tuned.
WITH_SGD = {"learning_rate": 0.03, "momentum": 0.9, "weight_decay": 0.0005}


def chosen_recipe(
    flags: dict[str, Any], cluster: Cluster, imports: list[str]
) -> tuple[Recipe, Data | None]:
    """Also the data as the recipe wants it, unless a starting model has a say in that."""
    if cluster.size > 1:
        cluster.strategy  # noqa: B018  (machines must meet before TensorFlow does any work)
    named = overridden(read_recipe("default"), flags | {"weights": None, "stages": None})
    start = None if is_drawn(named.model) else _starting_model(named, imports)
    size = (named.image_size[0], named.image_size[1]) if named.image_size else None
    stored: list[ImageShape] = []

    def choose_size(shape: ImageShape) -> tuple[int, int]:
        stored.append(shape)
        return _size(shape, cluster)

    if start is None:
        data = load_data(named.data, size, choose_size=choose_size)
    else:
        data = data_for(named.data, size, start)
    if named.method == "abs" or _is_small_and_grey(stored[0] if stored else data.image_shape):
        recipe = overridden(read_recipe("default"), flags).model_copy(update={"to_fit": []})
    else:
        recipe = overridden(Recipe(**_for_photos(data, flags, start, cluster)), flags)
    return recipe, data if start is None else None


def _starting_model(recipe: Recipe, imports: list[str]) -> LoadedModel:
    import_modules(imports)
    from training.runs.assembly import model_to_fine_tune

    return model_to_fine_tune(recipe)


def _is_small_and_grey(shape: ImageShape) -> bool:
    return shape[2] == 1 and max(shape[:2]) < SMALLEST_GREY_PHOTO


def _size(stored: ImageShape, cluster: Cluster) -> tuple[int, int]:
    """A square, which suits upright and wide photos alike. Nothing is enlarged."""
    if max(stored[:2]) <= SIDE[False]:
        return stored[:2]
    side = SIDE[bool(cluster.gpu_details())]
    if min(stored[:2]) < side // 2:  # A strip, of which a square would keep little.
        scale = min(1, side / math.sqrt(stored[0] * stored[1]))
        return max(1, round(stored[0] * scale)), max(1, round(stored[1] * scale))
    return (min(side, *stored[:2]),) * 2


def _has_nested_models(start: LoadedModel) -> bool:
    """A noise gate cannot pass from the images to the layers inside one."""
    if start.convention.stated:  # It would see the standardised images, not those in [0, 1].
        return True
    return any(hasattr(layer, "layers") for layer in start.function.layers)


def _for_photos(
    data: Data, flags: dict[str, Any], start: LoadedModel | None, cluster: Cluster
) -> dict[str, Any]:
    from gbn_keras import ThreatModel
    from gbn_keras.layers.inspection import gated_layers

    height, width, channels = data.image_shape
    keys = PHOTOS | ThreatModel.for_images(data.image_shape).radii
    keys |= WITH_SGD if flags.get("optimizer") == "sgd" else {}
    batch_size = flags.get("batch_size") or (32 if len(data.train) < FEW_IMAGES else 64)
    epochs = STEPS // math.ceil(len(data.train) / batch_size)
    validated = int(VALIDATED_PER_MINUTE * (flags.get("minutes") or MINUTES))
    keys |= {
        "validation_examples": min(max(validated, FEWEST_VALIDATED), MOST_VALIDATED),
        "epochs": min(max(epochs, FEWEST_EPOCHS), MOST_EPOCHS),
        "image_size": [height, width],
        "crop": min(height, width) // 8,
        "batch_size": batch_size,
        "to_fit": ["validate_every"],
    }
    if flags.get("minutes") or not flags.get("epochs"):
        keys["minutes"] = MINUTES
    if not flags.get("model"):
        keys |= {
            "model": BACKBONES[0],
            "stages": STAGES[bool(cluster.gpu_details())],
            "weights": "auto" if channels in (1, 3) else "none",
        }
    has_gates = start is not None and bool(gated_layers(start.function))
    method = flags.get("method") or keys["method"]
    if not has_gates and min(height, width) > 1 and not (start and _has_nested_models(start)):
        keys |= {"gates": "noise"} | ({"gated_layers": [0]} if method == "gbn-fast" else {})
    if method not in ONE_GRADIENT:
        keys["warmup_epochs"] = 1.0
    return keys
