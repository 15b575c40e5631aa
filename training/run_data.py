"""Reads the data of a run."""

from dataclasses import replace
from typing import Any

from gbn_cli.loading import LoadedModel
from gbn_core.errors import InputError
from gbn_core.migrations import DataRules
from gbn_core.pixels import RESIZE_RULES, WHOLE_IMAGE
from training.cluster import Cluster
from training.data import Data, Split, describe_data, hold_out, load_data, require_test
from training.data.split import ImageShape
from training.model_data import data_for
from training.recipes import Recipe


def data_of(recipe: Recipe, start: LoadedModel | None, cluster: Cluster) -> Data:
    """It also says what it found."""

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
        options["own_classes"] = recipe.data_rules != DataRules.FIRST_RELEASE
        data = data_for(recipe.data, recipe.image_size, start, **options)
    if data.test_fault and len(data.test):
        data = _with_a_test_of_our_own(data)
    cluster.say(f"Data: {recipe.data}\n{describe_data(data)}")
    require_test(data)
    return data


def held_out(data: Data, recipe: Recipe) -> tuple[Split, Split]:
    """The images to train on, and those to validate on."""
    different = data.train.count_different()
    count = min(recipe.validation_examples, max(different // 10, 1))
    rest, validation = hold_out(data.train, count, recipe.seed)
    if not len(rest) or not len(validation) or not len(data.test):
        raise InputError(
            f"{recipe.data} has too few different images to train, validate and test. Add more."
        )
    return rest, validation


def _with_a_test_of_our_own(data: Data) -> Data:
    """In place of one that holds nothing but copies of training images, if there are enough."""
    train, test = hold_out(data.train, data.train.count_different() // 5, seed=0)
    if not len(train) or not len(test):
        return data
    note = (
        f"All {len(data.test):,} test images are copies of training images, and are left out. "
        "A fifth of the training images was set aside for testing instead."
    )
    return replace(data, train=train, test=test, notes=(*data.notes, note), test_fault=None)
