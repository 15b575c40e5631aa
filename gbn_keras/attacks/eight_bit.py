"""Points that an 8-bit image file can hold."""

import math

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.threat import Norm
from gbn_keras.threat.solvers import bracket, row_max

LEVELS = 255


def snapped(points: np.ndarray) -> np.ndarray:
    return np.rint(points * LEVELS).astype("float32") / np.float32(LEVELS)


@backend.fused
def on_levels(norm: type[Norm], images: Tensor, points: Tensor, radius: Tensor) -> Tensor:
    """The change from `images` to `points`, in whole levels and as long as the ball allows.

    Plain rounding would leave an l1 or l2 ball, or lose a change that is spread thinly.
    """
    centre, change, reach = images * LEVELS, (points - images) * LEVELS, radius * LEVELS
    if norm.order == math.inf:
        low, high = ops.ceil(centre - reach - 3e-5), ops.floor(centre + reach + 3e-5)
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
        lambda at: -norm.measure(stretched(at) - centre), -reach * (1 - 2e-6), longest, halvings=16
    )
    return stretched(factor) / LEVELS
