"""Row-wise root finding for the projections. It needs no sort, which is slow on a CPU."""

from collections.abc import Callable

from keras import ops

from gbn_keras import backend
from gbn_keras.backend import Tensor

TINY = 1e-30


def row_sum(values: Tensor) -> Tensor:
    return ops.sum(values, axis=1, keepdims=True)


def row_max(values: Tensor) -> Tensor:
    return ops.max(values, axis=1, keepdims=True)


def room_toward(direction: Tensor, point: Tensor) -> Tensor:
    """How far each pixel can move in its direction before it leaves [0, 1]."""
    return ops.where(direction > 0, 1 - point, ops.where(direction < 0, point, 0.0))


def without_nan(gradient: Tensor) -> Tensor:
    return ops.clip(ops.where(ops.isnan(gradient), 0.0, gradient), -1e30, 1e30)


def unit_peak(values: Tensor) -> Tensor:
    """Rescales each row to a largest entry of 1, so that its squares do not underflow."""
    peak = row_max(ops.abs(values))
    return values / ops.where(peak > 0, peak, 1.0)


def unblocked(gradient: Tensor, point: Tensor) -> Tensor:
    """The gradient without the entries that push against the box, at unit peak."""
    return unit_peak(ops.where(room_toward(gradient, point) > 0, gradient, 0.0))


def fill_level(rate: Tensor, capacity: Tensor, goal: Tensor) -> Tensor:
    """The t with sum(min(t * rate, capacity)) = goal; or one that fills all, if none has.

    The sum is concave and piecewise linear, so Newton's method arrives exactly, from below.
    """

    def improve(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        level, _, count = state
        filled = level * rate
        slope = row_sum(ops.where(filled < capacity, rate, 0.0))
        missing = ops.relu(goal - row_sum(ops.minimum(filled, capacity)))
        rise = ops.where(slope > TINY, missing / ops.maximum(slope, TINY), 0.0)
        return level + rise, ops.any(rise > 1e-5 * level), count + 1

    start = (ops.zeros_like(goal), ops.convert_to_tensor(True), 0)
    return backend.while_loop(lambda s: ops.logical_and(s[1], s[2] < 40), improve, start)[0]


def bracket(
    total: Callable[[Tensor], Tensor], goal: Tensor, high: Tensor, halvings: int
) -> tuple[Tensor, Tensor]:
    """Narrows [0, high] around the threshold at which the falling `total` drops below `goal`."""

    def halve(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        low, high, count = state
        middle = (low + high) / 2
        is_enough = total(middle) >= goal
        return ops.where(is_enough, middle, low), ops.where(is_enough, high, middle), count + 1

    return backend.while_loop(lambda s: s[2] < halvings, halve, (ops.zeros_like(high), high, 0))[:2]


def amounts_summing_to(
    amounts: Callable[[Tensor], Tensor], price: Tensor | float, goal: Tensor, high: Tensor
) -> Tensor:
    """`amounts(threshold)` for the threshold in [0, high] where sum(price * amounts) = goal.

    `amounts` falls as the threshold rises. If even `amounts(0)` is too little, that is returned.
    """
    low, high = bracket(lambda at: row_sum(price * amounts(at)), goal, high, halvings=18)
    more, less = amounts(low), amounts(high)
    reached = row_sum(price * less)
    share = (goal - reached) / ops.maximum(row_sum(price * more) - reached, TINY)
    return less + ops.clip(share, 0.0, 1.0) * (more - less)
