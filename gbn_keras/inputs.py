"""Checks a caller's images and labels, and brings them to one form."""

from typing import Any

import keras
import numpy as np

from gbn_core.errors import InputError
from gbn_core.layout import fits
from gbn_core.pixels import ROUNDING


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
    _check_layout(images.shape, shape)
    if images.dtype == np.uint8:
        return images
    low, high = images.min(), images.max()
    if not np.isfinite([float(low), float(high)]).all():
        raise InputError("The images hold NaN or infinite values. Remove or repair those images.")
    if low < -ROUNDING or high > 1 + ROUNDING:
        remedy = (
            "Divide them by 255, or pass them as uint8."
            if low >= 0 and high > 16
            else "Undo any standardisation, and put it inside the classifier."
        )
        raise InputError(
            f"Images must be in [0, 1]; these {images.dtype} images range from {float(low):g} to "
            f"{float(high):g}. {remedy}"
        )
    return (images.clip(0, 1) if low < 0 or high > 1 else images).astype("float32", copy=False)


def _check_layout(batch: tuple[int, ...], shape: tuple[int | None, ...] | None) -> None:
    is_declared = shape is not None and fits(batch[1:], shape)
    if len(batch) == 4 and batch[1] in (1, 3) and batch[3] > 4 and not is_declared:
        raise InputError(
            f"Images of shape {batch} look channels first. Make them channels last, with "
            "np.transpose(images, (0, 2, 3, 1))."
        )
    if shape is not None and not is_declared:
        raise InputError(
            f"The classifier takes a batch of images of shape {shape}; got an array of shape "
            f"{batch}. Resize the images, or add the batch axis."
        )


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
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    elif labels.ndim > 1:
        is_one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(-1) == 1).all()
        if labels.shape[1:] != (num_classes,) or not is_one_hot:
            raise InputError(
                f"Labels of shape {labels.shape} are not one-hot over the classifier's "
                f"{num_classes} classes. Pass class numbers."
            )
        labels = labels.argmax(-1)
    is_known = np.isin(labels, np.arange(num_classes))
    if not is_known.all():
        raise InputError(
            f"The classifier has {num_classes} classes, so labels must be whole numbers from 0 to "
            f"{num_classes - 1}; got {labels[~is_known][0]}."
        )
    return labels.astype("int32")
