"""Gradients through a gated model under another routing than its own."""

import contextlib
import dataclasses
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from keras import ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.gradients.base import (
    Classifier,
    Gradient,
    GradientResult,
    GraphModel,
    Loss,
    objective,
    real_logits,
    require_not_negative,
)
from gbn_keras.layers.routing import Routing, routing

WIDEST_GATE_SPREAD = 20.0


def softened_gates(temperature: Any) -> contextlib.AbstractContextManager[Routing]:
    """A routing that brings each gate's logits within `WIDEST_GATE_SPREAD`, and then divides them.

    Args:
        temperature: The divisor, or one for each example. At 0 the logits stay as they are.
    """

    def divisor(gate: Tensor) -> Tensor:
        spread = ops.stop_gradient(ops.max(gate, axis=-1) - ops.min(gate, axis=-1))
        scaled = ops.multiply(temperature, ops.maximum(spread / WIDEST_GATE_SPREAD, 1.0))
        return ops.where(scaled > 0, scaled, 1.0)[:, None]

    return routing(temperature=divisor)


@dataclass(frozen=True)
class _Rerouted(Gradient):
    access = "gate-aware"
    passes = 4

    @abstractmethod
    def _routing(self) -> contextlib.AbstractContextManager[Routing]: ...

    def in_graph(
        self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any
    ) -> GradientResult:
        rerouted = objective(classifier.logits, loss, data, self._routing)
        gradient, (losses, _) = backend.input_gradient(rerouted, points)
        return GradientResult.of_one_pass(gradient, losses, real_logits(classifier, points))

    def obstacle(self, classifier: GraphModel) -> str | None:
        lack = None if classifier.num_domains else "the model has no gates that can be reached"
        return super().obstacle(classifier) or lack

    def applies_to(self, classifier: Classifier) -> bool:
        return super().applies_to(classifier) and classifier.num_domains > 1


@dataclass(frozen=True)
class SoftenedGates(_Rerouted):
    """Through softened gates, so that hard and saturated ones pass the gradient on.

    Args:
        temperature: Divides the gates' logits, after those that lie more than 20 apart have been
            brought within 20. It may be one number for each example.
    """

    temperature: Any = 2.5

    name = "softened-gates"

    def __post_init__(self) -> None:
        require_not_negative("temperature", self.temperature)

    def faded(self, share: Any) -> Self:
        return dataclasses.replace(self, temperature=1 + (self.temperature - 1) * share)

    def _routing(self) -> contextlib.AbstractContextManager[Routing]:
        return softened_gates(self.temperature)


@dataclass(frozen=True)
class ThroughBranch(_Rerouted):
    """Through one branch, as if there were no gates. The loss still sees the gates' logits.

    Args:
        branch: Its number, or one for each example.
    """

    branch: Any = 0

    name = "through-branch"

    def __post_init__(self) -> None:
        require_not_negative("branch", self.branch)

    def _routing(self) -> contextlib.AbstractContextManager[Routing]:
        return routing(self.branch, record_gates=True)
