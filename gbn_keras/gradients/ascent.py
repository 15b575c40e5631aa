"""The gradient that an attack climbs."""

from collections.abc import Callable
from typing import Any

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.threat.solvers import without_nan

_finite = backend.fused(without_nan)


def ascent(objective: Callable[[Tensor], Any], point: Tensor) -> tuple[Tensor, Tensor, Any]:
    """For `objective(point) -> (losses, extra)`: the finite gradient, the losses and `extra`."""

    def with_losses(point: Tensor) -> tuple[Tensor, Any]:
        losses, extra = objective(point)
        return losses, (losses, extra)

    gradient, (losses, extra) = backend.input_gradient(with_losses, point)
    return _finite(gradient), losses, extra
