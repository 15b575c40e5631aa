"""Projected gradient descent (Madry et al., 2018)."""

from dataclasses import dataclass
from typing import NamedTuple

from keras import ops

from gbn_keras import backend
from gbn_keras.attacks.ascent import AscentAttack, to_linear_optimum
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.gradient import FINAL_CHECK, Update
from gbn_keras.backend import Tensor
from gbn_keras.gradients import GradientResult
from gbn_keras.threat import L1, Norm


class PGDState(NamedTuple):
    point: Tensor


class StepSize(NamedTuple):
    """One of the two is 0."""

    fixed: Tensor
    in_radii: Tensor


@dataclass(frozen=True, kw_only=True)
class PGD(AscentAttack):
    """Steps of a fixed size in the steepest direction, each projected onto the ball and the box.

    An l1 step is spread over the k steepest pixels that can move, k drawn from 5 to 20.

    Args:
        step_size: In the attack's norm. By default `2.5 * radius / steps`, and the run ends by
            also trying the point that would be best if the model were linear.
        random_start: Whether a run starts at a random point of the ball, or at the image.
            A fraction starts within that share of the radius.
        early_stop: Off by default, so that every example gets the whole radius.
    """

    steps: int = 50
    step_size: float | None = None
    random_start: bool | float = True
    early_stop: bool = False

    stops_in_training = True

    def init(self, problem: Problem, origins: Tensor, seed: Tensor) -> PGDState:
        return PGDState(self.first_point(problem, backend.fold_seed(seed, -1)))

    def first_point(self, problem: Problem, seed: Tensor) -> Tensor:
        if not self.random_start:
            return problem.images
        radius = float(self.random_start) * problem.radius
        if self.norm != "linf":
            radius *= backend.uniform(ops.shape(radius), backend.fold_seed(seed, 0))
        return self.geometry.sample(problem.images, radius, seed)

    @property
    def size(self) -> StepSize:
        return StepSize(self.step_size or 0.0, 0.0 if self.step_size else 2.5 / self.steps)

    def schedule(self) -> list[Update]:
        return [Update(projected_step, self.size)] * self.steps

    def updates(self) -> list[Update]:
        if self.step_size is None:
            return [*self.schedule(), Update(to_linear_optimum), FINAL_CHECK]
        return [*self.schedule(), FINAL_CHECK]


@dataclass(frozen=True, kw_only=True)
class PGDFromSphere(PGD):
    """Starts at the full radius, as several published training programs do."""

    def first_point(self, problem: Problem, seed: Tensor) -> Tensor:
        return self.geometry.sample(problem.images, problem.radius, seed)


@dataclass(frozen=True, kw_only=True)
class LowNoisePGD(PGD):
    """Half of the examples start at the image, and the rest in noise of a random size."""

    def first_point(self, problem: Problem, seed: Tensor) -> Tensor:
        draw = backend.uniform(ops.shape(problem.radius), backend.fold_seed(seed, 0))
        radius = ops.relu(2 * draw - 1) * problem.radius
        return super().first_point(problem._replace(radius=radius), seed)


def projected_step(
    norm: type[Norm],
    problem: Problem,
    state: PGDState,
    result: GradientResult,
    size: StepSize,
    seed: Tensor,
) -> PGDState:
    in_radii = size.in_radii * problem.radius
    spread = ops.ones_like(problem.radius)
    if norm is L1:
        # A long default step needs more pixels, or the box would swallow it.
        spread = ops.floor(5 + 16 * backend.uniform((), seed)) * ops.maximum(in_radii / 2.5, 1.0)
    length = size.fixed + in_radii
    return PGDState(_stepped(norm, problem, state.point, result.gradient, length, spread))


@backend.fused
def _stepped(
    norm: type[Norm],
    problem: Problem,
    point: Tensor,
    gradient: Tensor,
    length: Tensor,
    spread: Tensor,
) -> Tensor:
    moved = point + length * norm.direction(gradient, point, spread)
    return norm.project(moved, problem.images, problem.radius)
