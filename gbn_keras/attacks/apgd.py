"""Auto-PGD (Croce and Hein, 2020) and its l1 form (Croce and Hein, 2021)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Network, Problem, Trial
from gbn_keras.attacks.gradient import GradientAttack
from gbn_keras.attacks.iterative import likeliest_rivals
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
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
class APGD(GradientAttack):
    """PGD that sets its own step size, for each example, on cross-entropy.

    Args:
        shrink: In l1, whether a run starts at three times the radius and passes through twice.
    """

    shrink: bool = True

    @property
    def iterations(self) -> int:
        return len(self._schedule())

    def _schedule(self) -> np.ndarray:
        phases = [(1, self.steps)]
        if self.norm == "l1" and self.shrink and self.steps >= 5:
            wide = math.ceil(0.3 * self.steps)
            phases = [(3, wide), (2, wide), (1, self.steps - 2 * wide)]
        rows = []
        for scale, steps in phases:
            reviews = self._reviews(steps)
            for step in range(steps + 1):
                is_last = step == steps
                following = max(scale - is_last, 1)
                rows.append((step == 0, is_last, reviews.get(step, 0), scale, following))
        return np.array(rows, "float32")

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

    def start(
        self, network: Network, problem: Problem, seed: Tensor
    ) -> MomentumState | SparseState:
        point, scale = problem.images, float(ScheduleRow(*self._schedule()[0]).scale)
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

    def step(
        self,
        network: Network,
        problem: Problem,
        state: MomentumState | SparseState,
        index: Tensor,
        seed: Tensor,
    ) -> tuple[MomentumState | SparseState, Trial]:
        gradient, loss, logits = network.climb(self, problem, state.point)
        row = ops.take(ops.convert_to_tensor(self._schedule()), index, axis=0)
        update = _sparse_update if self.norm == "l1" else _momentum_update
        moved = update(self.geometry, problem, state, gradient, loss[:, None], row)
        return moved, Trial(state.point, logits)

    def maximize(self, network: Network, problem: Problem, seed: Tensor) -> Tensor:
        def step(loop: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            index, state = loop
            return index + 1, self.step(network, problem, state, index, seed)[0]

        start = (0, self.start(network, problem, seed))
        return backend.while_loop(lambda loop: loop[0] < self.iterations, step, start)[1].peak.point


@dataclass(frozen=True, kw_only=True)
class TargetedAPGD(APGD):
    """APGD on the targeted difference of logits ratio, once for each likely wrong class.

    Args:
        targets: How many wrong classes to try, at most.
    """

    targets: int = 9

    def aims(self, victim: Classifier, logits: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        return likeliest_rivals(logits, labels, self.targets)

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        logits = network.logits(point)
        return losses.targeted_dlr(logits, problem.labels, problem.aim), logits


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
    gradient: Tensor,
    loss: Tensor,
    row: Tensor,
) -> MomentumState:
    now = ScheduleRow(*ops.unstack(row, len(ScheduleRow._fields)))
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
    gradient: Tensor,
    loss: Tensor,
    row: Tensor,
) -> SparseState:
    now = ScheduleRow(*ops.unstack(row, len(ScheduleRow._fields)))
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
