"""Checks arrays of images and labels, from a caller or from a file. `name` is for messages."""

import numpy as np

from gbn_core.errors import InputError
from gbn_core.layout import MOST_COLOUR_CHANNELS
from gbn_core.pixels import ROUNDING


def require_channels_last(shape: tuple[int, ...], name: str) -> None:
    if len(shape) == 4 and shape[1] <= MOST_COLOUR_CHANNELS < shape[3]:
        raise InputError(
            f"{name} has shape {shape}, which looks channels first. Make it channels last, with "
            "x.transpose(0, 2, 3, 1)."
        )


def bytes_or_unit_floats(images: np.ndarray, name: str) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    low, high = float(images.min()), float(images.max())
    if np.isnan(low):
        raise InputError(f"{name} contains NaN. Remove or repair those images.")
    if low < -ROUNDING or high > 1 + ROUNDING:
        remedy = (
            "Divide them by 255, or give them as uint8."
            if low >= 0 and high > 16
            else "Undo any standardisation, which belongs inside the classifier."
        )
        raise InputError(
            f"{name} has dtype {images.dtype}, so its values must lie in [0, 1]; they range from "
            f"{low:.8g} to {high:.8g}. {remedy}"
        )
    return (images.clip(0, 1) if low < 0 or high > 1 else images).astype("float32", copy=False)


def class_numbers(labels: np.ndarray, count: int, name: str) -> np.ndarray:
    """Labels of at most `count` classes, given as `(N,)`, `(N, 1)` or one-hot, as int32 `(N,)`."""
    remedy = "Give class numbers from 0, as (N,) or (N, 1), or one-hot rows."
    if labels.dtype.kind not in "iufb" or labels.ndim > 2 or labels.size == 0:
        raise InputError(f"{name} has dtype {labels.dtype} and shape {labels.shape}. {remedy}")
    if labels.ndim == 2 and labels.shape[1] > 1:
        is_one_hot = ((labels == 1).sum(1) == 1) & (np.count_nonzero(labels, axis=1) == 1)
        if not is_one_hot.all():
            raise InputError(
                f"{name} has shape {labels.shape}, but row {is_one_hot.argmin()} is not one-hot. "
                f"{remedy}"
            )
        labels = labels.argmax(1)
    values = labels.ravel().astype("float64")
    is_known = (values >= 0) & (values < count) & (values == np.floor(values))
    if not is_known.all():
        raise InputError(
            f"{name} must hold whole numbers from 0 to {count - 1:,}; got "
            f"{labels.ravel()[is_known.argmin()]}. {remedy}"
        )
    return values.astype("int32")
