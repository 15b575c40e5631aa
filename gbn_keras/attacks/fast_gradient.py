"""FGSM (Goodfellow et al., 2015) and MI-FGSM (Dong et al., 2018), through CleverHans."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.best import Trial
from gbn_keras.attacks.iterative import IterativeAttack
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.threat.solvers import unit_peak, without_nan


@ops.custom_gradient
def _with_usable_gradient(point: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
    return point, lambda upstream: unit_peak(without_nan(upstream))


@dataclass(frozen=True, kw_only=True)
class _CleverHansAttack(IterativeAttack):
    norms = ("linf", "l2")
    iterations = 1

    @staticmethod
    def unavailable() -> str | None:
        return None if keras.backend.backend() == "tensorflow" else "needs the TensorFlow backend"

    @abstractmethod
    def _call_library(self, model: Callable[[Tensor], Tensor], problem: Problem) -> Tensor: ...

    def _arguments(self, problem: Problem) -> dict[str, Any]:
        return {
            "x": problem.images,
            "y": ops.zeros_like(problem.labels),
            "eps": problem.radius,
            "norm": self.geometry.order,
            "clip_min": 0.0,
            "clip_max": 1.0,
            "sanity_checks": False,
        }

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
        def right_or_wrong(point: Tensor) -> Tensor:
            # CleverHans stalls on confident models. These two even logits have the direction of
            # the real cross-entropy's gradient, and never saturate.
            odds = losses.log_odds(classifier.logits(_with_usable_gradient(point)), problem.labels)
            return ops.stack([ops.zeros_like(odds), odds - ops.stop_gradient(odds)], axis=-1)

        point = self._call_library(right_or_wrong, problem)
        return state, Trial(point, classifier.logits(point))


@dataclass(frozen=True, kw_only=True)
class FGSM(_CleverHansAttack):
    """One step of the whole radius."""

    passes_per_step = 4

    def _call_library(self, model: Callable[[Tensor], Tensor], problem: Problem) -> Tensor:
        from cleverhans.tf2.attacks.fast_gradient_method import fast_gradient_method

        return fast_gradient_method(model, **self._arguments(problem))


@dataclass(frozen=True, kw_only=True)
class MIFGSM(_CleverHansAttack):
    """Steps of `radius / steps` along the running sum of normalised gradients.

    Args:
        steps: In one run.
        decay: Of that sum, at each step.
    """

    steps: int = 10
    decay: float = 1.0

    @property
    def passes_per_step(self) -> float:
        return 3 * self.steps + 1

    def _call_library(self, model: Callable[[Tensor], Tensor], problem: Problem) -> Tensor:
        from cleverhans.tf2.attacks.momentum_iterative_method import momentum_iterative_method

        arguments = self._arguments(problem)
        return momentum_iterative_method(
            model,
            eps_iter=arguments["eps"] / self.steps,
            nb_iter=self.steps,
            decay_factor=self.decay,
            **arguments,
        )
