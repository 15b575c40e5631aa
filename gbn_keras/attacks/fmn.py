"""The Fast Minimum-Norm attack (Pintor et al., 2021), started from images of other classes.

Attacks that start at the image or in noise meet the gradients that training has bent. One that
comes from a real image of another class arrives at the ball from a side that training never saw.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses, objectives
from gbn_keras.attacks.base import Hints, Problem
from gbn_keras.attacks.gradient import GradientAttack, Update
from gbn_keras.attacks.objectives import Objective, Targets
from gbn_keras.backend import Tensor
from gbn_keras.gradients import GradientResult
from gbn_keras.threat import L2, Norm

BISECTIONS = 8
FIRST_RATE, LAST_RATE = 0.05, 0.001  # by which the ball shrinks or grows in a step
LAST_STEP = 0.01  # as a share of the first


class FMNState(NamedTuple):
    point: Tensor
    ball: Tensor  # the radius of the ball that holds the point
    has_start: Tensor
    # The ends of the opening bisection. The far one is misclassified.
    near: Tensor
    far: Tensor


class Decay(NamedTuple):
    """One step's settings."""

    size: Tensor  # as a share of the l2 distance to the image
    rate: Tensor


@dataclass(frozen=True, kw_only=True)
class FMN(GradientAttack):
    """From a misclassified image, shrinks a ball around the original and keeps the mistake in it.

    Each run starts from the nearest given image of one wrong class, and a restart from a random
    one. So give it images of all classes together: with one class it has only noise to start from.

    Args:
        targets: How many wrong classes to start from, at most.
        step_size: The first step, as a share of the l2 distance to the image. By default 0.3 in
            l2, and otherwise 1, since the projection there undoes most of a step.
    """

    targets: int = 9
    step_size: float | None = None

    @property
    def target_ranks(self) -> Sequence[int]:
        return range(self.targets)

    def objective(self, problem: Problem) -> Objective:
        return Objective(objectives.untargeted_lead, Targets(problem.labels, problem.target))

    def origins(self, problem: Problem, hints: Hints, random: np.random.Generator) -> np.ndarray:
        """Of the target class if there is one, or else of any other."""
        pool, images, labels = hints.starting_images, problem.images, problem.labels
        if pool is None:
            return images
        of_target = np.where(
            problem.restart[:, None] > 0,
            pool.drawn(images, labels, problem.target, random),
            pool.nearest(images, labels, problem.target),
        )
        of_any = pool.drawn(images, labels, np.full_like(labels, losses.UNTARGETED), random)
        return np.where((of_target != images).any(1, keepdims=True), of_target, of_any)

    def init(self, problem: Problem, origins: Tensor, seed: Tensor) -> FMNState:
        noise = backend.uniform(ops.shape(origins), seed)
        return FMNState(origins, problem.radius, problem.labels < 0, problem.images, noise)

    def updates(self) -> list[Update]:
        updates = [Update(_begin_bisection, needs_gradient=False)]
        for count in range(1, BISECTIONS + 1):
            updates.append(Update(_bisect, count == BISECTIONS, needs_gradient=False))
        first = self.step_size or (0.3 if self.norm == "l2" else 1.0)
        for index in range(self.steps):
            decay = (1 + math.cos(math.pi * index / self.steps)) / 2
            now = Decay(first * (LAST_STEP + decay), LAST_RATE + FIRST_RATE * decay)
            updates.append(Update(_closer, now))
        return updates

    def lacks_start(self, state: FMNState) -> Tensor:
        return ops.logical_not(state.has_start)


def _is_wrong(problem: Problem, result: GradientResult) -> Tensor:
    return losses.margin(result.logits, problem.labels)[:, None] > 0


def _begin_bisection(
    norm: type[Norm], problem: Problem, state: FMNState, result: GradientResult, *_: Any
) -> FMNState:
    # Noise is a poor start, so the report must count it as none.
    has_start = _is_wrong(problem, result)
    far = ops.where(has_start, state.point, state.far)
    return state._replace(point=(state.near + far) / 2, has_start=has_start[:, 0], far=far)


def _bisect(
    norm: type[Norm],
    problem: Problem,
    state: FMNState,
    result: GradientResult,
    is_last: Tensor,
    seed: Tensor,
) -> FMNState:
    is_wrong = _is_wrong(problem, result)
    near = ops.where(is_wrong, state.near, state.point)
    far = ops.where(is_wrong, state.point, state.far)
    point = ops.where(is_last > 0, far, (near + far) / 2)
    return FMNState(point, norm.measure(far - problem.images), state.has_start, near, far)


def _closer(
    norm: type[Norm],
    problem: Problem,
    state: FMNState,
    result: GradientResult,
    now: Decay,
    seed: Tensor,
) -> FMNState:
    factor = ops.where(_is_wrong(problem, result), 1 - now.rate, 1 + now.rate)
    # Any mistake within the radius will do, so a smaller ball would only make the task harder.
    ball = ops.maximum(state.ball * factor, problem.radius)
    length = now.size * L2.measure(state.point - problem.images)
    moved = state.point + length * L2.direction(result.gradient, state.point, ball)
    return state._replace(point=norm.project(moved, problem.images, ball), ball=ball)
