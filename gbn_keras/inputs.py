"""Checks a caller's images and labels, and brings them to one form."""

from typing import Any

import keras
import numpy as np

from gbn_core.arrays import bytes_or_unit_floats, class_numbers, require_channels_last
from gbn_core.errors import InputError
from gbn_core.layout import fits


def as_array(values: Any, name: str) -> np.ndarray:
    try:
        is_tensor = keras.ops.is_tensor(values)
        array = keras.ops.convert_to_numpy(values) if is_tensor else np.asarray(values)
    except ValueError as error:
        raise InputError(f"The {name} must all have one shape. Bring them to one.") from error
    if array.dtype.kind in "OUS" or array.ndim == 0:
        raise InputError(
            f"The {name} must be an array of numbers; got {type(values).__name__} "
            f"with dtype {array.dtype}."
        )
    return array


def checked_images(images: Any, shape: tuple[int | None, ...] | None = None) -> np.ndarray:
    """The images as a channels-last array, either uint8 or float32 in [0, 1]."""
    images = as_array(images, "images")
    if images.ndim < 2 or images.size == 0:
        raise InputError(f"Expected a batch of at least one image; got shape {images.shape}.")
    if shape is not None and len(shape) == images.ndim == 3 and shape[-1] == 1:
        images = images[..., None] if fits((*images.shape[1:], 1), shape) else images
    if shape is None or not fits(images.shape[1:], shape):
        require_channels_last(images.shape, "The array of images")
        if shape is not None:
            raise InputError(
                f"The classifier takes a batch of images of shape {shape}; got an array of shape "
                f"{images.shape}. Resize the images, or add the batch axis."
            )
    return bytes_or_unit_floats(images, "The array of images")


def float_images(images: Any, shape: tuple[int | None, ...] | None = None) -> np.ndarray:
    return as_floats(checked_images(images, shape))


def as_floats(images: np.ndarray) -> np.ndarray:
    """Of checked images."""
    return images.astype("float32") / 255 if images.dtype == np.uint8 else images


def unit_range(images: Any) -> Any:
    """A tensor of images as float32, with uint8 scaled to [0, 1]."""
    is_bytes = keras.backend.standardize_dtype(images.dtype) == "uint8"
    return keras.ops.cast(images, "float32") / (255 if is_bytes else 1)


def checked_labels(labels: Any, count: int, num_classes: int) -> np.ndarray:
    """Labels given as `(N,)`, `(N, 1)` or one-hot, as int32 `(N,)`."""
    labels = as_array(labels, "labels")
    if len(labels) != count:
        raise InputError(f"There are {count} images but {len(labels)} labels.")
    if labels.shape[1:] not in ((), (1,), (num_classes,)):
        raise InputError(
            f"Labels of shape {labels.shape} are not one-hot over the classifier's "
            f"{num_classes} classes. Pass class numbers."
        )
    # A tensor may come in bfloat16, which NumPy does not count as a number.
    numbers = labels.astype("float32") if labels.dtype.kind == "V" else labels
    return class_numbers(numbers, num_classes, f"For {num_classes} classes, the array of labels")
