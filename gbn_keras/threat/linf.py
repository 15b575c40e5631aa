"""The linf norm."""

import math

from keras import ops

from gbn_keras.backend import Tensor, fused, uniform
from gbn_keras.threat.norm import Norm
from gbn_keras.threat.solvers import fill_level, room_toward, row_max


class Linf(Norm):
    order = math.inf

    @staticmethod
    def measure(change: Tensor) -> Tensor:
        return row_max(ops.abs(change))

    @staticmethod
    def sample(center: Tensor, radius: Tensor, seed: Tensor) -> Tensor:
        noise = 2 * uniform(ops.shape(center), seed) - 1
        return ops.clip(center + radius * noise, 0.0, 1.0)

    @staticmethod
    def direction(gradient: Tensor, point: Tensor, spread: Tensor) -> Tensor:
        return ops.sign(gradient)

    @staticmethod
    def project(point: Tensor, center: Tensor, radius: Tensor) -> Tensor:
        low, high = ops.maximum(center - radius, 0.0), ops.minimum(center + radius, 1.0)
        return ops.minimum(ops.maximum(point, low), high)

    @staticmethod
    def best_point(gradient: Tensor, center: Tensor, radius: Tensor) -> Tensor:
        return ops.clip(center + radius * ops.sign(gradient), 0.0, 1.0)

    @staticmethod
    @fused
    def shortest_step(gradient: Tensor, point: Tensor, gain: Tensor) -> Tensor:
        size, room = ops.abs(gradient), room_toward(gradient, point)
        return ops.sign(gradient) * ops.minimum(fill_level(size, size * room, gain), room)
