"""Projected gradient descent (Madry et al., 2018)."""

from dataclasses import dataclass

from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Network, Problem, Trial
from gbn_keras.attacks.gradient import GradientAttack
from gbn_keras.backend import Tensor
from gbn_keras.threat import Norm


@dataclass(frozen=True, kw_only=True)
class PGD(GradientAttack):
    """Steps of a fixed size in the steepest direction, each projected onto the ball and the box.

    An l1 step is spread over the k steepest pixels that can move, k drawn from 5 to 20.

    Args:
        step_size: In the attack's norm. By default `2.5 * radius / steps`, and the run ends by
            also trying the point that would be best if the model were linear.
        early_stop: Off by default, so that every example gets the whole radius.
    """

    steps: int = 50
    step_size: float | None = None
    early_stop: bool = False

    @property
    def iterations(self) -> int:
        # The start is judged too, and so is the linear optimum.
        return self.steps + 1 + (self.step_size is None)

    def start(self, network: Network, problem: Problem, seed: Tensor) -> Tensor:
        if not self.random_start:
            return problem.images
        radius = float(self.random_start) * problem.radius
        if self.norm != "linf":
            radius *= backend.uniform(ops.shape(radius), backend.fold_seed(seed, 0))
        return self.geometry.sample(problem.images, radius, seed)

    def step(
        self, network: Network, problem: Problem, state: Tensor, index: Tensor, seed: Tensor
    ) -> tuple[Tensor, Trial]:
        gradient, _, logits = network.climb(self, problem, state)
        if self.step_size is None:
            point = ops.cond(
                index < self.steps,
                lambda: self.moved(problem, state, gradient, seed),
                lambda: self.geometry.best_point(gradient, problem.images, problem.radius),
            )
        else:
            point = self.moved(problem, state, gradient, seed)
        return point, Trial(state, logits)

    def moved(self, problem: Problem, point: Tensor, gradient: Tensor, seed: Tensor) -> Tensor:
        """One projected step."""
        ones = ops.ones_like(problem.radius)
        size = (
            2.5 * problem.radius / self.steps if self.step_size is None else self.step_size * ones
        )
        spread = ones
        if self.norm == "l1":
            spread = ops.floor(5 + 16 * backend.uniform((), seed)) * ones
            if self.step_size is None:
                # A long step needs more pixels, or the box would swallow it.
                spread *= ops.maximum(size / 2.5, 1.0)
        return _projected_step(self.geometry, problem, point, gradient, size, spread)

    def maximize(self, network: Network, problem: Problem, seed: Tensor) -> Tensor:
        def step(loop: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            index, point = loop
            gradient, _, logits = network.climb(self, problem, point)
            moved = self.moved(problem, point, gradient, backend.fold_seed(seed, index))
            if self.early_stop:
                moved = ops.where(losses.margin(logits, problem.labels)[:, None] > 0, point, moved)
            return index + 1, moved

        point = self.start(network, problem, backend.fold_seed(seed, -1))
        return backend.while_loop(lambda loop: loop[0] < self.steps, step, (0, point))[1]


@dataclass(frozen=True, kw_only=True)
class PGDFromSphere(PGD):
    """Starts at the full radius, as several published training programs do."""

    def start(self, network: Network, problem: Problem, seed: Tensor) -> Tensor:
        return self.geometry.sample(problem.images, problem.radius, seed)


@dataclass(frozen=True, kw_only=True)
class QuietPGD(PGD):
    """Half of the examples start at the image, and the rest in noise of a random size."""

    def start(self, network: Network, problem: Problem, seed: Tensor) -> Tensor:
        draw = backend.uniform(ops.shape(problem.radius), backend.fold_seed(seed, 0))
        radius = ops.relu(2 * draw - 1) * problem.radius
        return super().start(network, problem._replace(radius=radius), seed)


@backend.fused
def _projected_step(
    norm: type[Norm],
    problem: Problem,
    point: Tensor,
    gradient: Tensor,
    size: Tensor,
    spread: Tensor,
) -> Tensor:
    moved = point + size * norm.direction(gradient, point, spread)
    return norm.project(moved, problem.images, problem.radius)
