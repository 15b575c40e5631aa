"""The arithmetic of normalizing with several sets of statistics. All statistics are float32."""

from typing import NamedTuple

import keras
from keras import ops

from gbn_keras import backend
from gbn_keras.backend import Tensor


class GroupMoments(NamedTuple):
    mean: Tensor  # (groups, channels)
    variance: Tensor  # (groups, channels)
    is_present: Tensor  # (groups, 1): whether the batch held any of the group


def example_moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each example's mean and variance in each channel, both `(batch, channels)`."""
    features = ops.cast(features, "float32")
    spatial = tuple(range(1, len(features.shape) - 1))
    if not spatial:
        return features, ops.zeros_like(features)
    mean = ops.mean(features, spatial, keepdims=True)
    return ops.squeeze(mean, spatial), ops.mean(ops.square(features - mean), spatial)


def group_moments(features: Tensor, membership: Tensor, synchronized: bool) -> GroupMoments:
    """Batch moments for each group, with examples weighted by `membership` (batch, groups)."""

    def total(values: Tensor) -> Tensor:
        return backend.sum_over_replicas(values) if synchronized else values

    means, variances = example_moments(features)
    weights = membership[:, :, None]
    counts = total(ops.sum(weights, axis=0))
    divisor = ops.maximum(counts, 1e-12)
    mean = total(ops.sum(weights * means[:, None], axis=0)) / divisor
    spread = variances[:, None] + ops.square(means[:, None] - mean)
    return GroupMoments(mean, total(ops.sum(weights * spread, axis=0)) / divisor, counts > 1e-6)


def update_moving(
    mean: keras.Variable, variance: keras.Variable, batch: GroupMoments, momentum: float
) -> None:
    """Equation 2, for the groups that were in the batch."""
    # A float16 overflow makes the optimizer skip the step; the statistics must skip it too.
    is_usable = ops.logical_and(batch.is_present, ops.isfinite(batch.variance))
    for moving, observed in ((mean, batch.mean), (variance, batch.variance)):
        before = ops.convert_to_tensor(moving)
        after = momentum * before + (1 - momentum) * ops.stop_gradient(observed)
        moving.assign(ops.where(is_usable, after, before))


def scale_and_shift(features: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """One multiply-add, with factors that are `(channels,)` or `(batch, channels)`."""
    if len(scale.shape) == 2:
        shape = (-1, *[1] * (len(features.shape) - 2), scale.shape[-1])
        scale, shift = ops.reshape(scale, shape), ops.reshape(shift, shape)
    return features * ops.cast(scale, features.dtype) + ops.cast(shift, features.dtype)
