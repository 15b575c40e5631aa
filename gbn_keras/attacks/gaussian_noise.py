"""Gaussian noise (Rauber et al., 2017)."""

from dataclasses import dataclass

from keras import ops

from gbn_keras import backend
from gbn_keras.attacks.base import Network, Problem, Trial
from gbn_keras.attacks.iterative import IterativeAttack
from gbn_keras.backend import Tensor


@dataclass(frozen=True, kw_only=True)
class GaussianNoise(IterativeAttack):
    """Adds noise whose length after clipping is the radius.

    Args:
        samples: Draws in one run.
    """

    samples: int = 1

    norms = ("l2",)
    access = "black-box"
    passes_per_step = 1

    @property
    def iterations(self) -> int:
        return self.samples

    def start(self, network: Network, problem: Problem, seed: Tensor) -> tuple[()]:
        return ()

    def step(
        self, network: Network, problem: Problem, state: tuple[()], index: Tensor, seed: Tensor
    ) -> tuple[tuple[()], Trial]:
        noise = backend.normal(ops.shape(problem.images), seed)
        point = self.geometry.best_point(noise, problem.images, problem.radius)
        return state, Trial(point, network.logits(point))
