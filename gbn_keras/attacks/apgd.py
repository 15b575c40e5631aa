"""Auto-PGD (Croce and Hein, 2020) and its l1 form (Croce and Hein, 2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import objectives
from gbn_keras.attacks.ascent import AscentAttack
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.gradient import FINAL_CHECK, Update
from gbn_keras.attacks.objectives import Objective, Targets
from gbn_keras.backend import Tensor
from gbn_keras.gradients import GradientResult
from gbn_keras.threat import L1, Norm
from gbn_keras.threat.solvers import row_sum

LOWEST = -3e38


class Peak(NamedTuple):
    """The point with the highest loss so far."""

    point: Tensor
    gradient: Tensor
    loss: Tensor


class MomentumState(NamedTuple):
    point: Tensor
    peak: Peak
    step_share: Tensor  # of the radius
    previous_point: Tensor
    previous_loss: Tensor
    rises: Tensor  # steps that raised the loss since the last review
    loss_to_beat: Tensor  # by the next review


class SparseState(NamedTuple):
    point: Tensor
    peak: Peak
    step_share: Tensor
    spread: Tensor  # pixels that a step moves
    changed: Tensor  # pixels in which the peak differed from the image at the last review


class ScheduleRow(NamedTuple):
    """What one iteration does."""

    is_first: Tensor  # of its phase
    is_last: Tensor
    review_after: Tensor  # the number of steps under review, or 0
    scale: Tensor  # of the radius
    next_scale: Tensor


@dataclass(frozen=True, kw_only=True)
class APGD(AscentAttack):
    """PGD that sets its own step size, for each example, on cross-entropy.

    Args:
        random_start: Whether a run starts at a random point of the ball, or at the image.
            A fraction starts within that share of the radius.
        shrink: In l1, whether a run starts at three times the radius and passes through twice.
    """

    random_start: bool | float = True
    shrink: bool = True

    def schedule(self) -> list[Update]:
        phases = [(1, self.steps)]
        if self.norm == "l1" and self.shrink and self.steps >= 5:
            wide = math.ceil(0.3 * self.steps)
            phases = [(3, wide), (2, wide), (1, self.steps - 2 * wide)]
        rule, updates = _sparse_update if self.norm == "l1" else _momentum_update, []
        for scale, steps in phases:
            reviews = self._reviews(steps)
            for step in range(steps + 1):
                is_last = step == steps
                following = max(scale - is_last, 1)
                row = ScheduleRow(step == 0, is_last, reviews.get(step, 0), scale, following)
                updates.append(Update(rule, row))
        return updates

    def updates(self) -> list[Update]:
        return [*self.schedule()[:-1], FINAL_CHECK]

    def _reviews(self, steps: int) -> dict[int, int]:
        """At which steps the step size is reviewed, and over how many steps."""

        def percent(share: int) -> int:
            return max(steps * share // 100, 1)

        window = percent(4 if self.norm == "l1" else 22)
        reviews, step = {}, window
        while step <= steps:
            reviews[step] = window
            if self.norm != "l1":
                window = max(window - percent(3), percent(6))
            step += window
        return reviews

    def init(self, problem: Problem, origins: Tensor, seed: Tensor) -> MomentumState | SparseState:
        point, scale = problem.images, self.schedule()[0].settings.scale
        if self.random_start:
            point = self.geometry.sample(point, scale * self.random_start * problem.radius, seed)
        ones = ops.ones_like(problem.radius)
        peak = Peak(point, ops.zeros_like(point), LOWEST * ones)
        if self.norm != "l1":
            return MomentumState(
                point, peak, 2 * ones, point, LOWEST * ones, 0 * ones, LOWEST * ones
            )
        if self.random_start:
            changed = _changed_pixels(point, problem)
            return SparseState(point, peak, ones, changed / 1.5, changed)
        pixels = point.shape[1]
        return SparseState(point, peak, ones, 0.05 * pixels * ones, pixels * ones)

    def result(self, state: MomentumState | SparseState) -> Tensor:
        return state.peak.point


@dataclass(frozen=True, kw_only=True)
class TargetedAPGD(APGD):
    """APGD on the targeted difference of logits ratio, once for each likely wrong class.

    Args:
        targets: How many wrong classes to try, at most.
    """

    targets: int = 9

    @property
    def target_ranks(self) -> Sequence[int]:
        return range(self.targets)

    def objective(self, problem: Problem) -> Objective:
        return Objective(objectives.targeted_dlr, Targets(problem.labels, problem.target))


def _higher(peak: Peak, point: Tensor, gradient: Tensor, loss: Tensor) -> Peak:
    wins = loss > peak.loss
    return Peak(
        *(ops.where(wins, *pair) for pair in zip((point, gradient, loss), peak, strict=True))
    )


def _changed_pixels(point: Tensor, problem: Problem) -> Tensor:
    return ops.maximum(row_sum(ops.cast(ops.abs(point - problem.images) > 1e-5, "float32")), 1.0)


@backend.fused
def _momentum_update(
    norm: type[Norm],
    problem: Problem,
    state: MomentumState,
    result: GradientResult,
    now: ScheduleRow,
    seed: Tensor,
) -> MomentumState:
    gradient, loss = result.gradient, result.loss[:, None]
    is_first, is_review = now.is_first > 0, now.review_after > 0
    peak = _higher(state.peak, state.point, gradient, loss)
    rises = ops.where(is_first, 0.0, state.rises + ops.cast(loss > state.previous_loss, "float32"))

    # Halve the step and go back to the peak if the loss wavers, or has stalled at this size.
    is_stuck = ops.logical_or(rises <= 0.75 * now.review_after, peak.loss <= state.loss_to_beat)
    halves = ops.logical_and(is_review, is_stuck)
    share = ops.where(halves, state.step_share / 2, state.step_share)
    point = ops.where(halves, peak.point, state.point)
    gradient = ops.where(halves, peak.gradient, gradient)

    def project(target: Tensor) -> Tensor:
        return norm.project(target, problem.images, problem.radius)

    stepped = project(point + share * problem.radius * norm.direction(gradient, point, share))
    weight = ops.where(is_first, 1.0, 0.75)
    return MomentumState(
        project(point + weight * (stepped - point) + (1 - weight) * (point - state.previous_point)),
        peak,
        share,
        point,
        loss,
        ops.where(is_review, 0.0, rises),
        ops.where(is_review, ops.where(halves, LOWEST, peak.loss), state.loss_to_beat),
    )


@backend.fused
def _sparse_update(
    norm: type[Norm],
    problem: Problem,
    state: SparseState,
    result: GradientResult,
    now: ScheduleRow,
    seed: Tensor,
) -> SparseState:
    gradient, loss = result.gradient, result.loss[:, None]
    is_first, is_review = now.is_first > 0, now.review_after > 0
    begins_phase = ops.logical_and(is_first, state.peak.loss > LOWEST)
    earlier = state.peak._replace(loss=ops.where(is_first, LOWEST, state.peak.loss))
    peak = _higher(earlier, state.point, gradient, loss)

    # While the peak keeps getting sparser, go back to it with a full step; else shorten the step.
    changed = _changed_pixels(peak.point, problem)
    got_sparser = ops.logical_and(is_review, changed < 0.95 * state.changed)
    share = ops.where(is_review, ops.maximum(state.step_share / 1.5, 0.1), state.step_share)
    share = ops.where(ops.logical_or(got_sparser, is_first), 1.0, share)
    recounts = ops.logical_or(is_review, begins_phase)
    spread = ops.where(recounts, changed / 1.5, state.spread)
    point = ops.where(got_sparser, peak.point, state.point)
    gradient = ops.where(got_sparser, peak.gradient, gradient)

    size = share * now.scale * problem.radius
    target = point + size * L1.direction(gradient, point, ops.maximum(spread, 1.0))
    target = ops.where(now.is_last > 0, peak.point, target)
    moved = L1.project(target, problem.images, now.next_scale * problem.radius)
    return SparseState(moved, peak, share, spread, ops.where(recounts, changed, state.changed))
