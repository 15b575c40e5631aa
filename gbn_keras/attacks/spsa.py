"""Simultaneous perturbation stochastic approximation (Uesato et al., 2018)."""

from dataclasses import dataclass

from keras import ops

from gbn_keras import backend
from gbn_keras.adam import Adam, adam_direction, fresh_adam
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.best import Trial
from gbn_keras.attacks.sampling import SamplingAttack, margin_at, sum_over_samples
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class SPSA(SamplingAttack):
    """Adam on the margin's gradient, estimated from pairs of opposite random probes.

    Args:
        steps: In one run.
        samples: Queries for one estimate.
        step_size: Adam's learning rate.
        probe: How far a probe moves each pixel.
    """

    steps: int = 100
    samples: int = 8192
    step_size: float = 0.01
    probe: float = 0.01

    norms = ("linf", "l2")
    access = "black-box"

    @property
    def iterations(self) -> int:
        return self.steps

    @property
    def passes_per_step(self) -> float:
        return self.samples + 1

    def start(self, classifier: Classifier, problem: Problem, seed: Tensor) -> tuple[Tensor, Adam]:
        return self.geometry.sample(problem.images, problem.radius, seed), fresh_adam(
            problem.images
        )

    def step(
        self,
        classifier: Classifier,
        problem: Problem,
        state: tuple[Tensor, Adam],
        index: Tensor,
        seed: Tensor,
    ) -> tuple[tuple[Tensor, Adam], Trial]:
        def slope(problem: Problem, point: Tensor, seed: Tensor) -> tuple[Tensor]:
            signs = ops.sign(backend.uniform(ops.shape(point), seed) - 0.5)
            ahead, behind = (
                margin_at(classifier, problem, ops.clip(point + distance * signs, 0.0, 1.0))
                for distance in (self.probe, -self.probe)
            )
            return ((ahead - behind) * signs,)

        point, adam = state
        pairs = max(self.samples // 2, 1)
        (estimate,) = sum_over_samples(
            slope, point.shape[1:], problem, point, pairs, self.copies, seed
        )
        direction, adam = adam_direction(adam, estimate)
        moved = point + self.step_size * direction
        point = self.geometry.project(moved, problem.images, problem.radius)
        return (point, adam), Trial(point, classifier.logits(point))
