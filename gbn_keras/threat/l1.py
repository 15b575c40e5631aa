"""The l1 norm."""

from keras import ops

from gbn_keras.backend import Tensor, fused, normal
from gbn_keras.threat import solvers
from gbn_keras.threat.norm import Norm
from gbn_keras.threat.solvers import room_toward, row_max, row_sum


class L1(Norm):
    order = 1

    @staticmethod
    def measure(change: Tensor) -> Tensor:
        return row_sum(ops.abs(change))

    @staticmethod
    def sample(center: Tensor, radius: Tensor, seed: Tensor) -> Tensor:
        noise = normal(ops.shape(center), seed)
        return L1.project(center + noise, center, radius)

    @staticmethod
    @fused
    def direction(gradient: Tensor, point: Tensor, spread: Tensor) -> Tensor:
        gradient = solvers.unblocked(gradient, point)
        # The root spreads the small entries, so that few halvings tell them apart.
        size = ops.sqrt(ops.abs(gradient))

        def chosen(threshold: Tensor) -> Tensor:
            return ops.cast(size > threshold, "float32")

        threshold, _ = solvers.bracket(
            lambda at: row_sum(chosen(at)), spread, ops.ones_like(spread), halvings=12
        )
        step = ops.sign(gradient) * chosen(threshold)
        return step / ops.maximum(L1.measure(step), 1.0)

    @staticmethod
    @fused
    def project(point: Tensor, center: Tensor, radius: Tensor) -> Tensor:
        change = point - center
        size, room = ops.abs(change), room_toward(change, center)
        kept = solvers.amounts_summing_to(
            lambda cut: ops.minimum(ops.relu(size - cut), room), 1.0, radius, row_max(size)
        )
        return ops.clip(center + ops.sign(change) * kept, 0.0, 1.0)

    @staticmethod
    @fused
    def best_point(gradient: Tensor, center: Tensor, radius: Tensor) -> Tensor:
        return ops.clip(center + _steepest_pixels_first(gradient, center, 1.0, radius), 0.0, 1.0)

    @staticmethod
    @fused
    def shortest_step(gradient: Tensor, point: Tensor, gain: Tensor) -> Tensor:
        return _steepest_pixels_first(gradient, point, ops.abs(gradient), gain)


def _steepest_pixels_first(
    gradient: Tensor, point: Tensor, price: Tensor | float, budget: Tensor
) -> Tensor:
    size, room = ops.abs(solvers.unblocked(gradient, point)), room_toward(gradient, point)
    moved = solvers.amounts_summing_to(
        lambda threshold: ops.where(size > threshold, room, 0.0),
        price,
        budget,
        ops.ones_like(budget),
    )
    return ops.sign(gradient) * moved
