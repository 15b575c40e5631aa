"""Completes a recipe: shows its data and model to the library's chooser, and takes the answers."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gbn_cli.arguments import import_modules
from gbn_cli.loading import LoadedModel
from training.cluster import Cluster
from training.data import Data, stratified_sample
from training.recipes import Recipe, left_to_the_clock
from training.recipes.schema import is_architecture
from training.recipes.validation import validated
from training.recipes.variants import keys_for
from training.run_data import data_of
from training.runs.folder import has_run, stored_recipe

if TYPE_CHECKING:
    from gbn_keras.choosing.run import Observations

# Of the sample that the chooser sees: images of each class, and values in all.
SEEN_OF_A_CLASS, MOST_SEEN_VALUES = 400, 2**25


def completed(recipe: Recipe, cluster: Cluster, imports: list[str]) -> tuple[Recipe, Data]:
    """The recipe with nothing left open, and its data."""
    cluster.connect()
    start = None if is_architecture(recipe.model) else _starting_model(recipe, imports)
    data = data_of(recipe, start, cluster)
    from gbn_keras.choosing.radii import are_two_valued
    from gbn_keras.choosing.run import method_settings, settings_for

    seen = _observations(recipe, data, start, cluster)
    fill = settings_for if recipe.choose else method_settings
    given = recipe.stated("with_method", *recipe.auto_keys)
    keys = fill(seen, given)
    if table := keys_for(recipe, keys["method"]):
        given |= table
        keys = fill(seen, given)
    if recipe.choose and not recipe.radii and are_two_valued(seen.images):
        cluster.say("The images are nearly black and white, like digits, and get MNIST's radii.")
    keys |= {"choose": False, "resize": data.resize_rule, "image_size": list(data.image_shape[:2])}
    whole = validated(keys, "")
    whole = whole.model_copy(update=_gates(whole, given, recipe, data, start))
    if not recipe.choose:
        return whole, data
    fitted = {*(recipe.to_fit or ()), *({"validate_every"} - keys.keys())}
    whole = whole.model_copy(update={"to_fit": sorted(fitted)})
    return whole if recipe.minutes else left_to_the_clock(whole, given), data


def _starting_model(recipe: Recipe, imports: list[str]) -> LoadedModel:
    import_modules(imports)
    from training.runs.assembly import model_to_fine_tune

    return model_to_fine_tune(recipe)


def _is_defended(path: Path, start: LoadedModel) -> bool:
    is_baseline = has_run(path) and stored_recipe(path).method == "vanilla"
    return bool(start.metadata.threat) and not is_baseline


def _observations(
    recipe: Recipe, data: Data, start: LoadedModel | None, cluster: Cluster
) -> "Observations":
    from gbn_keras.choosing.balance import rarest_first
    from gbn_keras.choosing.run import Observations
    from gbn_keras.layers.anatomy import anatomy_of, kernel_scale_of
    from gbn_keras.layers.conversion import can_convert

    shuffled = stratified_sample(data.train, len(data.train), seed=0)
    most = max(MOST_SEEN_VALUES // math.prod(data.image_shape), 1)
    count = min(SEEN_OF_A_CLASS * len(data.class_names), most)
    sample = shuffled.take(rarest_first(shuffled.labels)[:count])
    anatomy = anatomy_of(start.function) if start else None
    if start and anatomy and not anatomy.branches:
        anatomy = dataclasses.replace(anatomy, may_gain_gates=can_convert(start.function))
    images, has_gpu = sample.images(slice(None)), bool(cluster.gpu_details())
    # An undefended model has little to lose, and gains more union at the full rate.
    kernel_scale = None
    if recipe.choose and start and _is_defended(Path(recipe.model), start):
        kernel_scale = kernel_scale_of(start.function)
    return Observations(images, sample.labels, data.train.labels, anatomy, kernel_scale, has_gpu)


def _gates(
    whole: Recipe, given: dict[str, Any], recipe: Recipe, data: Data, start: LoadedModel | None
) -> dict[str, Any]:
    """The gates that the run will add, by name, so that it keeps them in a later release."""
    from gbn_keras.choosing.method import gated_layers_for, gates_for
    from gbn_keras.choosing.run import training_threat
    from gbn_keras.layers.conversion import suited_gates
    from gbn_keras.layers.inspection import gated_layers
    from training.runs.assembly import make_method

    if start is not None and (own := gated_layers(start.function)):
        return {"gating": own[0].gating} if recipe.choose and "gating" not in given else {}
    are_settled = "gates" in given and not recipe.choose
    if make_method(whole).normalization != "gbn" or are_settled:
        return {}
    threat, layers = training_threat(whole.model_dump(exclude_none=True)), given.get("gated_layers")
    gates = given.get("gates") or (
        suited_gates(start.function, threat, layers or "auto")
        if start is not None
        else gates_for(threat, data.image_shape, sees_images=True)
    )
    return {"gates": gates, "gated_layers": layers or gated_layers_for(gates)}
