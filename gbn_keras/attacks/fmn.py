"""The Fast Minimum-Norm attack (Pintor et al., 2021), started from images of other classes.

Attacks that start at the image or in noise meet the gradients that training has bent. One that
comes from a real image of another class arrives at the ball from a side that training never saw.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Network, Problem, Trial
from gbn_keras.attacks.gate_aware import real_logits, softening
from gbn_keras.attacks.iterative import IterativeAttack, likeliest_rivals
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.layers.routing import routing
from gbn_keras.threat import L2, Norm
from gbn_keras.threat.solvers import row_sum

BISECTIONS = 8
FIRST_RATE, LAST_RATE = 0.05, 0.001  # by which the ball shrinks or grows in a step
LAST_STEP = 0.01  # as a share of the first


class Approach(NamedTuple):
    point: Tensor
    reach: Tensor  # the radius of the ball that holds the point
    has_start: Tensor


@dataclass(frozen=True, kw_only=True)
class FMN(IterativeAttack):
    """From a misclassified image, shrinks a ball around the original and keeps the mistake in it.

    Each run starts from the batch's nearest image of one wrong class, and a restart from a random
    one. So give it images of all classes together: with one class it has only noise to start from.

    Args:
        steps: In one run.
        targets: How many wrong classes to start from, at most.
        step_size: The first step, as a share of the l2 distance to the image. By default 0.3 in
            l2, and otherwise 1, since the projection there undoes most of a step.
    """

    steps: int = 100
    targets: int = 9
    step_size: float | None = None

    @property
    def iterations(self) -> int:
        return self.steps

    def aims(self, victim: Classifier, logits: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        return likeliest_rivals(logits, labels, self.targets)

    def start(self, network: Network, problem: Problem, seed: Tensor) -> Approach:
        def is_wrong(point: Tensor) -> Tensor:
            return losses.margin(network.logits(point), problem.labels)[:, None] > 0

        def halve(loop: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            near, far, count = loop
            middle = (near + far) / 2
            wrong = is_wrong(middle)
            return ops.where(wrong, near, middle), ops.where(wrong, middle, far), count + 1

        other = _image_of_another_class(problem, seed)
        # Noise is a poor start, so the report must count it as none.
        has_start = is_wrong(other)
        far = ops.where(has_start, other, backend.uniform(ops.shape(other), seed))
        far = backend.while_loop(lambda s: s[2] < BISECTIONS, halve, (problem.images, far, 0))[1]
        return Approach(far, self.geometry.measure(far - problem.images), has_start[:, 0])

    def step(
        self, network: Network, problem: Problem, state: Approach, index: Tensor, seed: Tensor
    ) -> tuple[Approach, Trial]:
        gradient, _, logits = network.climb(self, problem, state.point)
        lead = losses.margin(logits, problem.labels)
        size = self.step_size or (0.3 if self.norm == "l2" else 1.0)
        progress = ops.cast(index, "float32") / self.steps
        closer = _closer(self.geometry, size, problem, state, gradient, lead[:, None] > 0, progress)
        return closer, Trial(state.point, logits)

    def lacks_start(self, state: Approach) -> Tensor:
        return ops.logical_not(state.has_start)

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        """The margin to raise, and the real model's logits."""
        logits = network.logits(point)
        return losses.margin(logits, problem.labels), logits


@dataclass(frozen=True, kw_only=True)
class SoftGatesFMN(FMN):
    """FMN with its gradient taken through softened gates.

    Args:
        temperature: As in `SoftGates`.
    """

    temperature: float = 4.0

    access = "gate-aware"
    passes_per_step = 4

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        with routing(temperature=softening(self.temperature)):
            logits = network.logits(point)
        return losses.margin(logits, problem.labels), real_logits(network, point)


def _image_of_another_class(problem: Problem, seed: Tensor) -> Tensor:
    """Of the aimed class if the batch has one, or else of any other."""
    images, labels = problem.images, problem.labels
    squares = row_sum(ops.square(images))
    distances = squares + ops.transpose(squares) - 2 * ops.matmul(images, ops.transpose(images))
    chance = backend.uniform(ops.shape(distances), seed)
    nearest = ops.where(problem.restart[:, None] > 0, chance, distances / images.shape[1])
    fallback = ops.where(ops.equal(labels[None], labels[:, None]), 4.0, 2 + chance)
    order = ops.where(ops.equal(labels[None], problem.aim[:, None]), nearest, fallback)
    return ops.take(images, ops.argmin(order, axis=1), axis=0)


@backend.fused
def _closer(
    norm: type[Norm],
    size: float,
    problem: Problem,
    state: Approach,
    gradient: Tensor,
    is_wrong: Tensor,
    progress: Tensor,
) -> Approach:
    decay = (1 + ops.cos(math.pi * progress)) / 2
    rate = LAST_RATE + FIRST_RATE * decay
    # Any mistake within the radius will do, so a smaller ball would only make the task harder.
    reach = ops.maximum(state.reach * ops.where(is_wrong, 1 - rate, 1 + rate), problem.radius)
    length = size * (LAST_STEP + decay) * L2.measure(state.point - problem.images)
    moved = state.point + length * L2.direction(gradient, state.point, reach)
    return Approach(norm.project(moved, problem.images, reach), reach, state.has_start)
