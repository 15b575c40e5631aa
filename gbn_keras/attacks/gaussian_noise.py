"""Gaussian noise (Rauber et al., 2017)."""

from dataclasses import dataclass

from keras import ops

from gbn_keras import backend
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.best import Trial
from gbn_keras.attacks.iterative import IterativeAttack
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class GaussianNoise(IterativeAttack):
    """Adds noise whose length after clipping is the radius.

    Args:
        samples: Draws in one run.
    """

    samples: int = 1

    norms = ("l2",)
    access = "black-box"

    @property
    def iterations(self) -> int:
        return self.samples

    def start(self, classifier: Classifier, problem: Problem, seed: Tensor) -> tuple[()]:
        return ()

    def step(
        self,
        classifier: Classifier,
        problem: Problem,
        state: tuple[()],
        index: Tensor,
        seed: Tensor,
    ) -> tuple[tuple[()], Trial]:
        noise = backend.normal(ops.shape(problem.images), seed)
        point = self.geometry.best_point(noise, problem.images, problem.radius)
        return state, Trial(point, classifier.logits(point))
