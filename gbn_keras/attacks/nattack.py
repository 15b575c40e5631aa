"""NATTACK (Li et al., 2019)."""

from dataclasses import dataclass

from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.best import Trial
from gbn_keras.attacks.sampling import SamplingAttack, margin_at, sum_over_samples
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class NAttack(SamplingAttack):
    """Moves a Gaussian in tanh space towards its most misleading samples.

    Args:
        steps: In one run.
        samples: Queries in one step.
        sigma: The Gaussian's standard deviation.
        step_size: The learning rate of its mean.
    """

    steps: int = 600
    samples: int = 300
    sigma: float = 0.1
    step_size: float = 0.008

    norms = ("linf", "l2")
    access = "black-box"

    @property
    def iterations(self) -> int:
        return self.steps

    @property
    def passes_per_step(self) -> float:
        return self.samples + 1

    def start(self, classifier: Classifier, problem: Problem, seed: Tensor) -> Tensor:
        # A pixel at 0 or 1 is at infinity in tanh space, where no sample would move it.
        inset = ops.minimum(problem.radius / 2, 0.15) + 1e-6
        return ops.arctanh(2 * ops.minimum(ops.maximum(problem.images, inset), 1 - inset) - 1)

    def step(
        self, classifier: Classifier, problem: Problem, state: Tensor, index: Tensor, seed: Tensor
    ) -> tuple[Tensor, Trial]:
        def image_at(problem: Problem, place: Tensor) -> Tensor:
            return self.geometry.project((ops.tanh(place) + 1) / 2, problem.images, problem.radius)

        def terms(problem: Problem, mean: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
            noise = backend.normal(ops.shape(mean), seed)
            margin = margin_at(classifier, problem, image_at(problem, mean + self.sigma * noise))
            # Measured from the mean's own margin, so that the variance keeps its digits.
            gain = margin - ops.tile(baseline, (ops.shape(mean)[0] // ops.shape(state)[0], 1))
            return gain * noise, noise, gain, ops.square(gain)

        point = image_at(problem, state)
        logits = classifier.logits(point)
        baseline = losses.margin(logits, problem.labels)[:, None]
        pixels = state.shape[1]
        totals = sum_over_samples(
            terms, (pixels, pixels, 1, 1), problem, state, self.samples, self.copies, seed
        )
        weighted_noise, noise, gain, square = (total / self.samples for total in totals)
        spread = ops.sqrt(ops.relu(square - ops.square(gain))) + 1e-18
        mean = state + self.step_size / self.sigma * (weighted_noise - gain * noise) / spread
        return mean, Trial(point, logits)
