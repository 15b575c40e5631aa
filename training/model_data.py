"""Loads data the way that an existing model needs it."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gbn_cli.loading import LoadedModel
from gbn_core.errors import InputError
from gbn_core.layout import square_image
from gbn_core.migrations import DataRules, data_rules_for
from gbn_core.pixels import is_resize_rule
from gbn_core.source import Shape
from training.data import Data, load_data
from training.data.classes import placeholder_names
from training.data.first_release.unseen import without_training_files
from training.data.labelling import CLASSES_FILE
from training.data.split import ImageShape


def image_shape_for(model: LoadedModel) -> Shape:
    if model.metadata.resize_rule and not is_resize_rule(model.metadata.resize_rule):
        raise InputError(
            f"{model.path} resizes images by the rule {model.metadata.resize_rule}, which this "
            "release does not know. Upgrade gbn-keras."
        )
    return model.metadata.image_shape or model.image_shape


def size_for(model: LoadedModel, size: Sequence[int] | None) -> tuple[int, int] | None:
    """The model's own image size, or else the one that was asked for."""
    wanted = (size[0], size[1]) if size else None
    height, width, _ = image_shape_for(model)
    if not height or not width:
        return wanted
    if wanted not in (None, (height, width)):
        raise InputError(f"{model.path} takes {height}x{width} images. Leave out --image-size.")
    return height, width


def _flat_values(model: LoadedModel) -> int | None:
    """How many values a model with a flat input takes, if nothing tells their shape."""
    shape = model.source.input_shape
    return shape[0] if shape and len(shape) == 1 and None in image_shape_for(model) else None


def file_shape_for(model: LoadedModel, size: Sequence[int] | None) -> ImageShape:
    """The shape to bring image files to."""
    sides, values = size_for(model, size), _flat_values(model)
    if sides is None and values and (square := square_image(model.source)):
        print(f"Guessed about the model: its input is {square} flattened.", file=sys.stderr)
        return square
    if sides is None:
        raise InputError(
            f"{model.path} does not say the size of its images. Give it with --image-size."
        )
    channels = max(values // math.prod(sides), 1) if values else image_shape_for(model)[2]
    return (*sides, channels or 3)


def class_names_for(model: LoadedModel, num_classes: int) -> tuple[str, ...] | None:
    """Its names, if it has any."""
    names = model.metadata.class_names
    if names and len(names) != num_classes:
        is_one_short = len(names) == num_classes - 1
        raise InputError(
            f"{model.path} tells {num_classes:,} classes apart, and has {len(names):,} names. "
            f"Give {CLASSES_FILE}"
            f"{', and a line for a background class if it has one' if is_one_short else ''}."
        )
    return names


def resize_rule_for(model: LoadedModel | None, resize: str | None) -> str:
    """The rule that was asked for, or else the model's own."""
    return resize or (model.metadata.resize_rule if model else None) or "crop"


def data_for(
    source: str,
    size: Sequence[int] | None,
    model: LoadedModel | None,
    need_train: bool = True,
    *,
    resize: str | None = None,
    rules: int = DataRules.CURRENT,
    own_classes: bool = False,
    **options: Any,
) -> Data:
    """With `own_classes`, data of other classes than the model's keeps its own, for fine-tuning.

    `options` are for `load_data`.
    """
    options |= {"need_train": need_train, "resize": resize_rule_for(model, resize), "rules": rules}
    load: Callable[..., Data] = functools.partial(load_data, source, **options)
    if model is None:
        return load((size[0], size[1]) if size else None)
    known = model.metadata.class_names
    load = functools.partial(load, class_names=None if own_classes else known)
    if not need_train:
        # The test images, and their brightness, are then those of the model's own run.
        rules = data_rules_for(rules, model.metadata.resize_rule)
        load = functools.partial(load, bit_depth=model.metadata.bit_depth, rules=rules)
    data = load(size_for(model, size), channels=image_shape_for(model)[2])
    if _flat_values(model) not in (None, math.prod(data.image_shape)):
        height, width, channels = file_shape_for(model, size)
        data = load((height, width), channels=channels)
    if (
        rules == DataRules.FIRST_SPLIT
        and data.test.names is not None
        and options.get("split", True)
    ):
        with contextlib.suppress(InputError):  # Then that release cannot have trained on it.
            first = load(data.image_shape[:2], rules=DataRules.FIRST_RELEASE)
            data = without_training_files(data, first.test)
    return _following(data, tuple(known)) if own_classes and known else data


def _following(data: Data, known: tuple[str, ...]) -> Data:
    """Numbers the classes as the model does, if they are its classes."""
    if sorted(data.class_names) == sorted(known):
        number = {name: label for label, name in enumerate(known)}
        labels = np.array([number[name] for name in data.class_names], np.int32)
        train, test = (replace(s, labels=labels[s.labels]) for s in (data.train, data.test))
        return replace(data, train=train, test=test, class_names=known)
    # Folders called 0 and 1 have names, which the model must store to be evaluated on them.
    is_bare = data.train.names is None and data.class_names == placeholder_names(len(known))
    return replace(data, class_names=known) if is_bare else data
