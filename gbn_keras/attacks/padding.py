"""Every new batch size costs a compilation, so batches are filled up to a few sizes."""

from typing import Any

import keras
import numpy as np
from keras import ops

FEW_KERNEL_ROWS, MOST_KERNEL_ROWS = 24, 128
SMALL_IMAGE, LARGE_IMAGE = 2**10, 2**15  # values


def padded_size(count: int) -> int:
    """For the model: the next of 4, 8, 16, 24, 32, 48, 64, 96, 128, ..."""
    power = max(4, 1 << (count - 1).bit_length())
    return 3 * power // 4 if power >= 32 and count <= 3 * power // 4 else power


def kernel_size(count: int, pixels: int, batch_size: int) -> int:
    """For an update rule, whose rows cost far less than its compilations, but on large images."""
    if count > MOST_KERNEL_ROWS or pixels > LARGE_IMAGE:
        return padded_size(count)
    if pixels > SMALL_IMAGE and count <= FEW_KERNEL_ROWS:
        return FEW_KERNEL_ROWS
    return min(padded_size(batch_size), MOST_KERNEL_ROWS)


def rows_of(arrays: Any, rows: np.ndarray | slice) -> Any:
    """These rows of each array or tensor in a structure, in NumPy."""
    return keras.tree.map_structure(lambda values: as_numpy(values)[rows], arrays)


def filled(arrays: Any, size: int) -> Any:
    """Each NumPy array in a structure, with its rows repeated up to `size`."""
    return keras.tree.map_structure(
        lambda array: array if len(array) == size else array[np.arange(size) % len(array)], arrays
    )


def as_numpy(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else ops.convert_to_numpy(values)
