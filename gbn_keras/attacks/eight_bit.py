"""Points that an 8-bit image file can hold."""

import math

import numpy as np
from keras import ops

from gbn_core.source import in_batches
from gbn_keras import backend
from gbn_keras.attacks.padding import MOST_KERNEL_ROWS, filled, kernel_size
from gbn_keras.backend import Tensor
from gbn_keras.threat import NORMS, Norm
from gbn_keras.threat.solvers import bracket, row_max

LEVELS = 255


def snapped(points: np.ndarray) -> np.ndarray:
    return np.rint(points * LEVELS).astype("float32") / np.float32(LEVELS)


def rounded(norm: str, images: np.ndarray, points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """`on_levels` for any number of NumPy rows."""
    given = images, points, np.reshape(radii, (-1, 1)).astype("float32")

    def round_batch(*rows: np.ndarray) -> np.ndarray:
        count = len(rows[0])
        padded = filled(rows, kernel_size(count, rows[0].shape[1], MOST_KERNEL_ROWS))
        return ops.convert_to_numpy(on_levels(NORMS[norm], *padded))[:count]

    return in_batches(round_batch, MOST_KERNEL_ROWS, *given)


@backend.fused
def on_levels(norm: type[Norm], images: Tensor, points: Tensor, radius: Tensor) -> Tensor:
    """The change from `images` to `points`, in whole levels and as long as the ball allows.

    Plain rounding would leave an l1 or l2 ball, or lose a change that is spread thinly.
    """
    centre, change, radius_in_levels = images * LEVELS, (points - images) * LEVELS, radius * LEVELS
    if norm.order == math.inf:
        low, high = (
            ops.ceil(centre - radius_in_levels - 3e-5),
            ops.floor(centre + radius_in_levels + 3e-5),
        )
        return (
            ops.clip(ops.minimum(ops.maximum(ops.round(centre + change), low), high), 0, LEVELS)
            / LEVELS
        )
    # Equal changes would all round up at once, and leave much of the radius unspent.
    change *= 1 + 1e-3 * ops.sin(ops.arange(change.shape[1], dtype="float32"))

    def stretched(factor: Tensor) -> Tensor:
        return ops.clip(ops.round(centre + factor * change), 0, LEVELS)

    longest = 1.5 + 1 / ops.maximum(row_max(ops.abs(change)), 1e-3)
    factor, _ = bracket(
        lambda at: -norm.measure(stretched(at) - centre),
        -radius_in_levels * (1 - 2e-6),
        longest,
        halvings=16,
    )
    return stretched(factor) / LEVELS
