"""The targeted Fast Adaptive Boundary attack (Croce and Hein, 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.gradient import GradientAttack, Move, Position, Slope
from gbn_keras.backend import Tensor
from gbn_keras.threat import Norm
from gbn_keras.threat.solvers import TINY, row_max, row_sum

OVERSHOOT = 1.05
STEP_BACK = 0.9
MOST_PULL_TO_IMAGE = 0.1


@dataclass(frozen=True, kw_only=True)
class FAB(GradientAttack):
    """Walks along the linearised boundary to a wrong class, towards its point nearest the image.

    Args:
        targets: How many wrong classes to try, at most.
        random_start: Whether the first restart begins at random, as later ones do.
    """

    targets: int = 9
    random_start: bool = False

    @property
    def target_ranks(self) -> Sequence[int]:
        return range(self.targets)

    def init(self, problem: Problem, origins: Tensor, seed: Tensor) -> Position:
        if self.restarts == 1 and not self.random_start:
            return Position(problem.images)
        drawn = self.geometry.sample(problem.images, problem.radius / 2, seed)
        is_random = problem.restart[:, None] + int(self.random_start) > 0
        return Position(ops.where(is_random, drawn, problem.images))

    def moves(self) -> list[Move]:
        return [Move(_toward_boundary), Move(_back_if_wrong, needs_gradient=False)] * self.steps


def _back_if_wrong(
    norm: type[Norm], problem: Problem, state: Position, slope: Slope, *_: Any
) -> Position:
    is_wrong = losses.margin(slope.logits, problem.labels)[:, None] > 0
    closer = problem.images + STEP_BACK * (state.point - problem.images)
    return Position(ops.where(is_wrong, closer, state.point))


def _toward_boundary(
    norm: type[Norm], problem: Problem, state: Position, slope: Slope, *_: Any
) -> Position:
    images, point, gradient = problem.images, state.point, slope.gradient
    # The boundary is the real model's, whichever gradient points the way.
    lead = losses.targeted_margin(slope.logits, problem.labels, problem.target)[:, None]
    peak = ops.maximum(row_max(ops.abs(gradient)), TINY)
    gradient, lead = gradient / peak, ops.clip(lead / peak, -1e15, 1e15)

    def to_plane(origin: Tensor, lead: Tensor) -> Tensor:
        return norm.shortest_step(-ops.sign(lead) * gradient, origin, ops.abs(lead))

    from_point = to_plane(point, lead)
    from_image = to_plane(images, lead + row_sum(gradient * (images - point)))
    near, far = (ops.maximum(norm.measure(step), 1e-8) for step in (from_point, from_image))
    pull = ops.minimum(near / (near + far), MOST_PULL_TO_IMAGE)
    blend = (1 - pull) * (point + OVERSHOOT * from_point) + pull * (images + OVERSHOOT * from_image)
    return Position(ops.clip(blend, 0.0, 1.0))
