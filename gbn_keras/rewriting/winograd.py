"""3x3 convolution in fewer products (Winograd's minimal filtering; Lavin and Gray, 2016).

Along an axis, the kernel and the features become polynomials' values at a few points, are
multiplied point by point, and are interpolated back. A tile of 4x4 outputs then takes 36 products
for each pair of channels, and not 144. All steps are matrix products, so gradients are as quick.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from keras import ops

from gbn_keras.backend import Tensor

LONGEST_TILE = 4
# With infinity as a last point. These lose fewer digits than 0, ±1 and ±2.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)


class Transforms(NamedTuple):
    """Along one axis, whose zero padding they include."""

    features: np.ndarray  # (points * tiles, size)
    kernel: np.ndarray  # (points, 3)
    outputs: np.ndarray  # (size, points * tiles)


@functools.cache
def _transforms(size: int) -> Transforms:
    if size == 1:
        return Transforms(np.eye(1), np.array([[0, 1, 0]]), np.eye(1))
    if size == 2:
        kernel = np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]])
        return Transforms(
            np.array([[1, 1], [0, 1], [1, 0]]), kernel, np.array([[1, 1, 0], [1, 0, 1]])
        )
    tiles = math.ceil(size / LONGEST_TILE)
    tile = math.ceil(size / tiles)
    points = tile + 2

    def powers(count: int) -> np.ndarray:
        finite = np.vander(_POINTS[: points - 1], count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])

    features = np.zeros((points, tiles, tiles * tile + 2))
    outputs = np.zeros((tiles * tile, points, tiles))
    for index, start in enumerate(range(0, tiles * tile, tile)):
        features[:, index, start : start + points] = np.linalg.inv(powers(points)).T
        outputs[start : start + tile, :, index] = powers(tile).T
    return Transforms(
        features[..., 1 : size + 1].reshape(-1, size), powers(3), outputs[:size].reshape(size, -1)
    )


def convolution(features: Tensor, kernel: Tensor) -> Tensor:
    """`keras.ops.conv` with a 3x3 kernel, stride 1 and "same" padding, on a known size.

    Beyond 2x2 it loses a digit, so it is for float32.
    """
    _, height, width, channels = features.shape
    filters = kernel.shape[-1]
    down, across = _transforms(height), _transforms(width)
    rows, columns = len(down.features), len(across.features)
    points = len(down.kernel), len(across.kernel)

    def apply(matrix: np.ndarray, values: Tensor, *shape: int) -> Tensor:
        matrix = np.broadcast_to(matrix, (*shape[:-1], *matrix.shape)).astype("float32")
        return ops.matmul(ops.cast(matrix, values.dtype), ops.reshape(values, (*shape, -1)))

    kernel = apply(np.kron(down.kernel, across.kernel), kernel, 9)
    values = apply(down.features, ops.transpose(features, (1, 2, 0, 3)), height)
    values = apply(across.features, values, rows, width)
    values = ops.matmul(
        ops.reshape(values, (points[0], rows // points[0], points[1], -1, channels)),
        ops.reshape(kernel, (points[0], 1, points[1], channels, filters)),
    )
    values = apply(down.outputs, apply(across.outputs, values, rows, columns), rows)
    return ops.transpose(ops.reshape(values, (height, width, -1, filters)), (2, 0, 1, 3))
