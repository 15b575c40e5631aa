"""Completes a recipe: shows its data and model to the library's chooser, and takes the answers."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from export.arguments import import_modules
from export.loading import LoadedModel
from gbn_core.pixels import RESIZE_RULES, WHOLE_IMAGE
from training.cluster import Cluster
from training.data import Data, describe_data, load_data, require_test, stratified_sample
from training.data.split import ImageShape
from training.model_data import data_for
from training.recipes import Recipe, left_to_the_clock
from training.recipes.schema import is_drawn
from training.recipes.validation import validated

if TYPE_CHECKING:
    from gbn_keras.choosing.run import Sighting

# Of the sample that the chooser sees: images of each class, and values in all.
SEEN_OF_A_CLASS, MOST_SEEN_VALUES = 400, 2**25


def completed(recipe: Recipe, cluster: Cluster, imports: list[str]) -> tuple[Recipe, Data | None]:
    """The recipe with nothing left open, and its data if that had to be read."""
    if cluster.size > 1:
        cluster.strategy  # noqa: B018  (machines must meet before TensorFlow does any work)
    start = None if is_drawn(recipe.model) else _starting_model(recipe, imports)
    data = data_of(recipe, start, cluster)
    from gbn_keras.choosing.radii import are_two_valued
    from gbn_keras.choosing.run import method_settings, settings_for

    seen = _sighting(data, start, cluster)
    given = {key: value for key, value in recipe.stated().items() if key not in recipe.auto_keys}
    keys = settings_for(seen, given) if recipe.choose else method_settings(seen, given) | given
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


def data_of(recipe: Recipe, start: LoadedModel | None, cluster: Cluster) -> Data:
    """Reads a run's data, and says what it found."""

    def choose_size(stored: ImageShape) -> tuple[int, int]:
        from gbn_keras.choosing.run import image_size_for

        return image_size_for(stored, bool(cluster.gpu_details()))

    resize: str | None = recipe.resize
    if recipe.choose and not resize:
        own = start.metadata.resize_rule if start else None
        resize = own if own in RESIZE_RULES else WHOLE_IMAGE
    options: dict[str, Any] = {"resize": resize, "rules": recipe.data_rules}
    if start is None and recipe.choose and not recipe.image_size:
        data = load_data(recipe.data, choose_size=choose_size, **options)
    else:
        # A run of the first releases took the starting model's classes, even those that it lacked.
        options["own_classes"] = recipe.data_rules > 1
        data = data_for(recipe.data, recipe.image_size, start, **options)
    cluster.say(f"Data: {recipe.data}\n{describe_data(data)}")
    require_test(data)
    return data


def _starting_model(recipe: Recipe, imports: list[str]) -> LoadedModel:
    import_modules(imports)
    from training.runs.assembly import model_to_fine_tune

    return model_to_fine_tune(recipe)


def _sighting(data: Data, start: LoadedModel | None, cluster: Cluster) -> "Sighting":
    from gbn_keras.choosing.balance import rarest_first
    from gbn_keras.choosing.run import Sighting
    from gbn_keras.layers.anatomy import anatomy_of
    from gbn_keras.layers.conversion import can_convert

    shuffled = stratified_sample(data.train, len(data.train), seed=0)
    most = max(MOST_SEEN_VALUES // math.prod(data.image_shape), 1)
    count = min(SEEN_OF_A_CLASS * len(data.class_names), most)
    sample = shuffled.take(rarest_first(shuffled.labels)[:count])
    anatomy = anatomy_of(start.function) if start else None
    if start and anatomy and not anatomy.branches:
        anatomy = dataclasses.replace(anatomy, may_gain_gates=can_convert(start.function))
    images, has_gpu = sample.images(slice(None)), bool(cluster.gpu_details())
    return Sighting(images, sample.labels, data.train.labels, anatomy, has_gpu)


def _gates(
    whole: Recipe, given: dict[str, Any], recipe: Recipe, data: Data, start: LoadedModel | None
) -> dict[str, Any]:
    """The gates that the run will add, by name, so that it keeps them in a later release."""
    from gbn_keras import ThreatModel
    from gbn_keras.choosing.method import gated_layers_for, gates_for
    from gbn_keras.layers.conversion import suited_gates
    from gbn_keras.layers.inspection import gated_layers
    from training.runs.assembly import make_method

    if start is not None and (own := gated_layers(start.function)):
        return {"gating": own[0].gating} if recipe.choose and "gating" not in given else {}
    if make_method(whole).normalization != "gbn" or not (recipe.choose or "gates" not in given):
        return {}
    threat, layers = ThreatModel(**whole.training_radii), given.get("gated_layers")
    gates = given.get("gates") or (
        suited_gates(start.function, threat, layers or "auto")
        if start is not None
        else gates_for(threat, data.image_shape, sees_images=True)
    )
    return {"gates": gates, "gated_layers": layers or gated_layers_for(gates)}
