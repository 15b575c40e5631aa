"""A data set from arrays in memory, checked before anything trains on it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbn_core.arrays import bytes_or_unit_floats, class_numbers, require_channels_last
from gbn_core.errors import InputError
from gbn_core.migrations import DataRules
from gbn_core.pixels import check_pixels
from training.data.classes import placeholder_names
from training.data.copies import number_images, with_honest_test
from training.data.labelling import match_numbers, number_classes
from training.data.limits import MAX_CLASSES, check_memory
from training.data.request import Request
from training.data.resizing import resize_array
from training.data.split import Data, ImageShape, Reader, Split, to_sixteen_bits, to_unit_range


class Arrays(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def data_from_arrays(
    request: Request,
    train: Arrays | None,
    test: Arrays,
    names: Sequence[str] = (),
    *,
    layout: str = "",
    left_out: Mapping[str, str] | None = None,
) -> Data:
    """`names` are the source's own class names, if it has any."""
    given = [part for part in (train, test) if part is not None]
    one_hot_width = max(part.labels.shape[-1] if part.labels.ndim == 2 else 1 for part in given)
    test = _checked(test, "test", request.source)
    if train is None:
        train = Arrays(test.images[:0], test.labels[:0])
    else:
        train = _checked(train, "train", request.source)

    height, width, channels = stored_shape = test.images.shape[1:]
    if train.images.shape[1:] != stored_shape:
        raise InputError(
            f"In {request.source}, training images have shape {train.images.shape[1:]} and test "
            f"images {stored_shape}. Store both at one size."
        )
    size = request.size_for((height, width, channels), default=(height, width))
    image_shape = (*size, request.channels or channels)
    if channels != image_shape[2] and {channels, image_shape[2]} != {1, 3}:
        raise InputError(
            f"The images of {request.source} have {channels} channels and the model takes "
            f"{image_shape[2]}. Use data of the kind that the model was trained on."
        )

    count = max(one_hot_width, 1 + train.labels.max(initial=0), 1 + test.labels.max())
    found = tuple(names) or placeholder_names(count)
    if request.class_names and found == placeholder_names(len(found)):
        present = np.union1d(train.labels, test.labels)
        labelling = match_numbers(request.source, present, request.class_names)
    else:
        labelling = number_classes(request, found)
    labels = labelling.of(found)
    if image_shape != stored_shape:
        check_memory(image_shape, len(train.images) + len(test.images))
    data = Data(
        train=_split(train.images, labels[train.labels], image_shape, request.resize),
        test=_split(test.images, labels[test.labels], image_shape, request.resize),
        class_names=labelling.names,
        labelling=labelling,
        image_shape=image_shape,
        resize_rule=request.resize,
        layout=layout,
        left_out=dict(left_out or {}),
        resized=None if image_shape == stored_shape else f"The {height}x{width}x{channels} images",
    )
    if request.rules == DataRules.FIRST_RELEASE:
        return data
    identities = number_images(_fingerprints(train.images, test.images))
    data = replace(
        data,
        train=replace(data.train, identities=identities[: len(data.train)]),
        test=replace(data.test, identities=identities[len(data.train) :]),
    )
    return with_honest_test(data, request.source, "x_train[{}]".format, "x_test[{}]".format)


def _fingerprints(*parts: np.ndarray) -> Iterator[bytes]:
    are_bytes = all(images.dtype == np.uint8 for images in parts)
    for images in parts:
        for image in images:
            levels = image if are_bytes else to_sixteen_bits(to_unit_range(image))
            yield hashlib.sha256(levels.tobytes()).digest()


def _split(images: np.ndarray, labels: np.ndarray, image_shape: ImageShape, rule: str) -> Split:
    def reader_for(rule: str) -> Reader:
        if images.shape[1:] == image_shape:
            return images.__getitem__
        return lambda positions: np.stack(
            [resize_array(images[position], image_shape, rule) for position in positions]
        )

    return Split(
        reader_for(rule), np.arange(len(labels)), labels, image_shape, reader_for=reader_for
    )


def _checked(arrays: Arrays, part: str, source: str) -> Arrays:
    images = _checked_images(arrays.images, f"x_{part} in {source}")
    if arrays.labels.shape[:1] != images.shape[:1]:
        raise InputError(
            f"In {source}, x_{part} has {len(images)} images and y_{part} has shape "
            f"{arrays.labels.shape}. Give one label for each image."
        )
    return Arrays(images, class_numbers(arrays.labels, MAX_CLASSES, f"y_{part} in {source}"))


def _checked_images(images: np.ndarray, name: str) -> np.ndarray:
    if images.ndim not in (3, 4) or images.size == 0:
        raise InputError(
            f"{name} has shape {images.shape}. Store one or more images as (N, height, width) or "
            "(N, height, width, channels)."
        )
    if images.ndim == 3:
        images = images[..., None]
    require_channels_last(images.shape, name)
    check_pixels(f"An image of {name}", images.shape[1], images.shape[2])
    if images.dtype != np.uint8 and images.dtype.kind not in "fb":
        raise InputError(
            f"{name} has dtype {images.dtype}. Store uint8 in [0, 255] or floats in [0, 1]."
        )
    return bytes_or_unit_floats(images, name)
