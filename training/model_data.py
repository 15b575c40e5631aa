"""Loads data the way that an existing model needs it."""

import functools
import math
import sys
from collections.abc import Sequence

from export.loading import LoadedModel
from gbn_core.errors import InputError
from gbn_core.layout import square_image
from gbn_core.source import Shape
from training.data import RESIZE_RULE, Data, load_data
from training.data.split import ImageShape


def image_shape_for(model: LoadedModel) -> Shape:
    if model.metadata.resize_rule not in (None, RESIZE_RULE):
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


def data_for(
    source: str, size: Sequence[int] | None, model: LoadedModel | None, need_train: bool = True
) -> Data:
    if model is None:
        return load_data(source, (size[0], size[1]) if size else None)
    load = functools.partial(
        load_data, source, class_names=model.metadata.class_names, need_train=need_train
    )
    data = load(size_for(model, size), channels=image_shape_for(model)[2])
    if _flat_values(model) in (None, math.prod(data.image_shape)):
        return data
    height, width, channels = file_shape_for(model, size)
    return load((height, width), channels=channels)
