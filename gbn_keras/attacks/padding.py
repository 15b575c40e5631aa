"""Every new batch size costs a compilation, so batches are filled up to a few sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops


def padded_size(count: int) -> int:
    """The next of 4, 8, 16, 24, 32, 48, 64, 96, 128, ..."""
    power = max(4, 1 << (count - 1).bit_length())
    return 3 * power // 4 if power >= 32 and count <= 3 * power // 4 else power


def filled(array: np.ndarray, size: int) -> np.ndarray:
    return array if len(array) == size else np.resize(array, (size, *array.shape[1:]))


def in_few_sizes(function: Callable[..., Any], norm: type, *arrays: np.ndarray) -> np.ndarray:
    """A fused `function(norm, *arrays)`, whose rows cost far less than its compilations do."""
    count = len(arrays[0])
    size = 16 if count <= 32 or arrays[0][0].size > 2**15 else 64
    pieces = [
        function(norm, *(filled(array[at : at + size], size) for array in arrays))
        for at in range(0, count, size)
    ]
    return np.concatenate(list(map(ops.convert_to_numpy, pieces)))[:count]
