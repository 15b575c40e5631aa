"""Attacks that reach into a gated model. Each is APGD on another loss, run once for each aim.

Whatever routing the loss uses, only the real model's answer counts as a success.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from keras import ops

from gbn_keras.attacks import losses
from gbn_keras.attacks.apgd import APGD
from gbn_keras.attacks.base import Network, Problem
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.layers.routing import routing

USUAL_LOGIT_SCALE = 4.0
WIDEST_GATE_SPREAD = 20.0


@dataclass(frozen=True, kw_only=True)
class _ForEachBranch(APGD):
    access = "gate-aware"
    passes_per_step = 4

    def aims(self, victim: Classifier, logits: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        return [np.full_like(labels, branch) for branch in range(victim.num_domains)]


def real_logits(network: Network, point: Tensor) -> Tensor:
    """The model's own answer, for an objective that takes its gradient from another routing."""
    return network.logits(ops.stop_gradient(point))


def softening(temperature: float | Tensor) -> Callable[[Tensor], Tensor]:
    """A routing's temperature that first brings a gate's logits within `WIDEST_GATE_SPREAD`."""

    def divisor(gate: Tensor) -> Tensor:
        spread = ops.stop_gradient(ops.max(gate, axis=-1) - ops.min(gate, axis=-1))
        return (temperature * ops.maximum(spread / WIDEST_GATE_SPREAD, 1.0))[:, None]

    return divisor


def _agreement(gate_logits: list[Tensor], branch: Tensor) -> Tensor:
    """The mean log probability that the gates give to `branch`."""
    return sum(losses.logit_of(ops.log_softmax(gate), branch) for gate in gate_logits) / len(
        gate_logits
    )


@dataclass(frozen=True, kw_only=True)
class ForcedBranch(_ForEachBranch):
    """Attacks one branch as if there were no gates, for each branch (the paper's Table 2)."""

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        with routing(problem.aim):
            logits = network.logits(point)
        return self.loss(logits, problem.labels), real_logits(network, point)


@dataclass(frozen=True, kw_only=True)
class GateFooling(_ForEachBranch):
    """Drives all gates to one branch and ignores the label, for each branch (the paper's E.6)."""

    passes_per_step = 3

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        with routing() as seen:
            logits = network.logits(point)
        return _agreement(seen.gate_logits, problem.aim), logits


@dataclass(frozen=True, kw_only=True)
class Steering(_ForEachBranch):
    """Drives all gates to one branch while it raises that branch's loss, for each branch.

    Args:
        gate_weight: Of the gates' log probability, against the loss.
        forced: Whether the loss is the branch's own, or that of the mixture that the gates make.
    """

    gate_weight: float = 1.0
    forced: bool = True

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        with routing(problem.aim if self.forced else None, record_gates=True) as seen:
            logits = network.logits(point)
        # Otherwise a model could drown the gates' term by scaling its logits up.
        loss = self.loss(logits * (USUAL_LOGIT_SCALE / problem.logit_scale), problem.labels)
        pull = self.gate_weight * _agreement(seen.gate_logits, problem.aim)
        return loss + pull, real_logits(network, point) if self.forced else logits


@dataclass(frozen=True, kw_only=True)
class SoftGates(APGD):
    """Takes its gradient through softened gates, so that hard and saturated ones pass it on.

    Args:
        temperatures: One run for each; it divides the gates' logits, after those that lie
            more than 20 apart have been brought within 20.
    """

    temperatures: tuple[float, ...] = (1.0, 4.0)

    access = "gate-aware"
    passes_per_step = 4

    def aims(self, victim: Classifier, logits: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        return [np.full_like(labels, run) for run in range(len(self.temperatures))]

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        temperature = ops.take(ops.convert_to_tensor(self.temperatures, "float32"), problem.aim)
        with routing(temperature=softening(temperature)):
            logits = network.logits(point)
        return self.loss(logits, problem.labels), real_logits(network, point)
