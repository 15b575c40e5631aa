"""The l2 norm."""

from keras import ops

from gbn_keras.backend import Tensor, fused, normal
from gbn_keras.threat import solvers
from gbn_keras.threat.norm import Norm
from gbn_keras.threat.solvers import TINY, fill_level, room_toward, row_sum


class L2(Norm):
    order = 2

    @staticmethod
    def measure(change: Tensor) -> Tensor:
        return ops.sqrt(row_sum(ops.square(change)))

    @staticmethod
    def sample(center: Tensor, radius: Tensor, seed: Tensor) -> Tensor:
        noise = normal(ops.shape(center), seed)
        return ops.clip(center + radius * noise / ops.maximum(L2.measure(noise), TINY), 0.0, 1.0)

    @staticmethod
    @fused
    def direction(gradient: Tensor, point: Tensor, spread: Tensor) -> Tensor:
        gradient = solvers.unblocked(gradient, point)
        return gradient / ops.maximum(L2.measure(gradient), TINY)

    @staticmethod
    @fused
    def project(point: Tensor, center: Tensor, radius: Tensor) -> Tensor:
        change = point - center
        shrink = ops.minimum(_stretch_to_radius(change, center, radius), 1.0)
        boxed = ops.clip(point, 0.0, 1.0)
        is_inside = L2.measure(boxed - center) <= radius
        return ops.where(is_inside, boxed, ops.clip(center + shrink * change, 0.0, 1.0))

    @staticmethod
    @fused
    def best_point(gradient: Tensor, center: Tensor, radius: Tensor) -> Tensor:
        gradient = solvers.unblocked(gradient, center)
        return ops.clip(center + _stretch_to_radius(gradient, center, radius) * gradient, 0.0, 1.0)

    @staticmethod
    @fused
    def shortest_step(gradient: Tensor, point: Tensor, gain: Tensor) -> Tensor:
        size, room = ops.abs(gradient), room_toward(gradient, point)
        level = fill_level(ops.square(size), size * room, gain)
        return ops.sign(gradient) * ops.minimum(level * size, room)


def _stretch_to_radius(change: Tensor, center: Tensor, radius: Tensor) -> Tensor:
    """The factor that gives `change` the length `radius` after it is clipped to the box."""
    room = room_toward(change, center)
    return ops.sqrt(fill_level(ops.square(change), ops.square(room), ops.square(radius)))
