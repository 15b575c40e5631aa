"""The targeted Fast Adaptive Boundary attack (Croce and Hein, 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras import ops

from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.gradient import GradientAttack, Update
from gbn_keras.backend import Tensor
from gbn_keras.gradients import GradientResult
from gbn_keras.threat import Norm
from gbn_keras.threat.solvers import TINY, row_max, row_sum

OVERSHOOT = 1.05
STEP_BACK = 0.9
MOST_PULL_TO_IMAGE = 0.1


class Linearised(NamedTuple):
    point: Tensor
    lead: Tensor  # of the target class, before the last step
    foreseen: Tensor  # the change of that lead which the gradient foresaw for the step
    scale: Tensor  # of the gradient, which makes it foresee the real model's changes


@dataclass(frozen=True, kw_only=True)
class FAB(GradientAttack):
    """Walks along the linearised boundary to a wrong class, towards its point nearest the image.

    Any gradient but the exact one may be off by a factor, so its length is fitted to the real model
    after each step.

    Args:
        targets: How many wrong classes to try, at most.
        random_start: Whether the first restart begins at random, as later ones do.
    """

    targets: int = 9
    random_start: bool = False

    @property
    def target_ranks(self) -> Sequence[int]:
        return range(self.targets)

    def init(self, problem: Problem, origins: Tensor, seed: Tensor) -> Linearised:
        point, ones = problem.images, ops.ones_like(problem.radius)
        if self.restarts > 1 or self.random_start:
            drawn = self.geometry.sample(point, problem.radius / 2, seed)
            point = ops.where(problem.restart[:, None] + int(self.random_start) > 0, drawn, point)
        return Linearised(point, 0 * ones, 0 * ones, ones)

    def updates(self) -> list[Update]:
        look = Update(_back_if_wrong, self.gradient.name != "exact", needs_gradient=False)
        return [Update(_toward_boundary), look] * self.steps


def _lead(problem: Problem, result: GradientResult) -> Tensor:
    """The boundary is the real model's, whichever gradient points the way."""
    return losses.targeted_margin(result.logits, problem.labels, problem.target)[:, None]


def _back_if_wrong(
    norm: type[Norm],
    problem: Problem,
    state: Linearised,
    result: GradientResult,
    fits: Tensor,
    seed: Tensor,
) -> Linearised:
    is_wrong = losses.margin(result.logits, problem.labels)[:, None] > 0
    closer = problem.images + STEP_BACK * (state.point - problem.images)
    # A step may be lost in rounding or noise, so the next is at most twice as long for it.
    fitted = ops.maximum((_lead(problem, result) - state.lead) / state.foreseen, state.scale / 2)
    scale = ops.where(ops.logical_and(fits > 0, ops.isfinite(fitted)), fitted, state.scale)
    return state._replace(point=ops.where(is_wrong, closer, state.point), scale=scale)


def _toward_boundary(
    norm: type[Norm], problem: Problem, state: Linearised, result: GradientResult, *_: Any
) -> Linearised:
    images, point = problem.images, state.point
    gradient, lead = state.scale * result.gradient, _lead(problem, result)
    peak = ops.maximum(row_max(ops.abs(gradient)), TINY)
    gradient, lead = gradient / peak, ops.clip(lead / peak, -1e15, 1e15)

    def to_plane(origin: Tensor, lead: Tensor) -> Tensor:
        return norm.shortest_step(-ops.sign(lead) * gradient, origin, ops.abs(lead))

    from_point = to_plane(point, lead)
    from_image = to_plane(images, lead + row_sum(gradient * (images - point)))
    near, far = (ops.maximum(norm.measure(step), 1e-8) for step in (from_point, from_image))
    pull = ops.minimum(near / (near + far), MOST_PULL_TO_IMAGE)
    blend = (1 - pull) * (point + OVERSHOOT * from_point) + pull * (images + OVERSHOOT * from_image)
    moved = ops.clip(blend, 0.0, 1.0)
    foreseen = row_sum(result.gradient * (moved - point))
    return Linearised(moved, _lead(problem, result), foreseen, state.scale)
