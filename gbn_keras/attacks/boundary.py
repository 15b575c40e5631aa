"""The Boundary attack (Brendel, Rauber and Bethge, 2018)."""

from dataclasses import dataclass
from typing import NamedTuple

from keras import ops

from gbn_keras import backend
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.best import Trial
from gbn_keras.attacks.iterative import IterativeAttack
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.threat import L2
from gbn_keras.threat.solvers import row_sum

TRIES_TO_START = 200
BISECTIONS = 12
ADAPTATION = 0.1


class Walk(NamedTuple):
    point: Tensor  # misclassified, once the walk has begun
    age: Tensor  # steps since it began; before that, minus the tries so far
    sideways: Tensor  # step sizes, as shares of the distance to the image
    inward: Tensor
    leap: Tensor  # the inward step of the opening bisection


@dataclass(frozen=True, kw_only=True)
class Boundary(IterativeAttack):
    """From a misclassified image, walks along the boundary to the original. It needs only labels.

    It starts from noise or from another image of the batch. An example with no such start is
    left as it is.

    Args:
        steps: Queries in one run.
        step_size: The first sideways and inward step, as a share of the distance.
    """

    steps: int = 25_000
    step_size: float = 0.01

    norms = ("l2",)
    access = "black-box"

    @property
    def iterations(self) -> int:
        return self.steps

    def start(self, classifier: Classifier, problem: Problem, seed: Tensor) -> Walk:
        ones = ops.ones_like(problem.radius)
        return Walk(
            problem.images, 0 * ones, self.step_size * ones, self.step_size * ones, ones / 2
        )

    def step(
        self, classifier: Classifier, problem: Problem, state: Walk, index: Tensor, seed: Tensor
    ) -> tuple[Walk, Trial]:
        noise = 2 * backend.uniform(ops.shape(state.point), seed) - 1
        point = _proposal(problem.images, state, noise, index)
        logits = classifier.logits(point)
        is_wrong = ops.not_equal(ops.cast(ops.argmax(logits, axis=-1), "int32"), problem.labels)
        return _adapted(state, point, is_wrong[:, None]), Trial(point, logits)

    def has_given_up(self, state: Walk) -> Tensor:
        return state.age[:, 0] <= -TRIES_TO_START

    def lacks_start(self, state: Walk) -> Tensor:
        return state.age[:, 0] <= 0


def _tests_sideways_alone(walk: Walk) -> Tensor:
    return ops.equal(ops.mod(walk.age, 5), 0)


@backend.fused
def _proposal(images: Tensor, walk: Walk, noise: Tensor, index: Tensor) -> Tensor:
    rows = ops.arange(ops.shape(images)[0], dtype="int32")
    neighbour = ops.take(images, ops.mod(rows + 1 + index // 2, ops.shape(images)[0]), axis=0)
    first = ops.where(ops.equal(index % 2, 0), neighbour, (noise + 1) / 2)

    away = walk.point - images
    distance = ops.maximum(L2.measure(away), 1e-12)
    noise = noise - away * row_sum(noise * away) / ops.square(distance)
    sideways = walk.sideways * distance * noise / ops.maximum(L2.measure(noise), 1e-12)
    on_sphere = (away + sideways) / ops.sqrt(1 + ops.square(walk.sideways))
    inward = ops.where(_tests_sideways_alone(walk), 0.0, walk.inward)
    change = ops.where(walk.age <= BISECTIONS, (1 - walk.leap) * away, (1 - inward) * on_sphere)
    return ops.where(walk.age > 0, ops.clip(images + change, 0.0, 1.0), first)


@backend.fused
def _adapted(walk: Walk, point: Tensor, is_wrong: Tensor) -> Walk:
    """Steers the steps so that half the sideways ones succeed, and a quarter of the full ones."""
    success = ops.cast(is_wrong, "float32")
    has_begun, is_walking = walk.age > 0, walk.age > BISECTIONS
    alone = _tests_sideways_alone(walk)
    sideways = walk.sideways * ops.exp(ADAPTATION * (success - 0.5))
    inward = walk.inward * ops.exp(ADAPTATION * (success - 0.25))
    return Walk(
        ops.where(is_wrong, point, walk.point),
        ops.where(has_begun, walk.age + 1, ops.where(is_wrong, 1.0, walk.age - 1)),
        ops.where(ops.logical_and(is_walking, alone), ops.clip(sideways, 1e-4, 1.0), walk.sideways),
        ops.where(ops.logical_and(is_walking, ~alone), ops.clip(inward, 1e-6, 0.5), walk.inward),
        ops.where(ops.logical_and(has_begun, ~is_wrong), walk.leap / 2, walk.leap),
    )
