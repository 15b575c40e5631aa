"""Attacks that reach into a gated model: APGD and FMN with another gradient or another loss.

Those that aim at a class start at the image. A random start is noise that a gate detects, and the
run would then stay in the branch made for that noise, and miss the other branches' weaknesses.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.attacks import losses, objectives
from gbn_keras.attacks.apgd import APGD, TargetedAPGD
from gbn_keras.attacks.base import NO_HINTS, Hints, OnProgress, Outcome, Problem, unobserved
from gbn_keras.attacks.fmn import FMN
from gbn_keras.attacks.gradient import GradientAttack, averaged_like, single
from gbn_keras.attacks.objectives import Objective, Targets
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.gradients import Exact, Gradient, SoftenedGates, ThroughBranch
from gbn_keras.layers.routing import routing

USUAL_LOGIT_SCALE = 4.0


class GateTargets(NamedTuple):
    """The data of a loss on the gates."""

    targets: Targets
    branch: Tensor
    gate_weight: Tensor
    # Of the logits. Otherwise a model could drown the gates' term by scaling them up.
    factor: Tensor


def _gate_targets(problem: Problem, gate_weight: float) -> GateTargets:
    weights = 0 * problem.radius[:, 0] + gate_weight
    targets = Targets(problem.labels, problem.target)
    return GateTargets(targets, problem.variant, weights, USUAL_LOGIT_SCALE / problem.logit_scale)


def _agreement(logits: Tensor, gates: list[Tensor], branch: Tensor) -> Tensor:
    """The mean log probability that the gates give to `branch`."""
    return sum(losses.logit_of(ops.log_softmax(gate), branch) for gate in gates) / len(gates)


@dataclass(frozen=True)
class _Steered:
    loss: Callable[[Tensor, list[Tensor], Targets], Tensor]

    def __call__(self, logits: Tensor, gates: list[Tensor], wanted: GateTargets) -> Tensor:
        own = self.loss(logits * wanted.factor, gates, wanted.targets)
        return own + wanted.gate_weight * _agreement(logits, gates, wanted.branch)


def _evasion(logits: Tensor, gates: list[Tensor], wanted: GateTargets) -> Tensor:
    lead = losses.targeted_margin(logits * wanted.factor, *wanted.targets)
    # The log of one minus the branch's probability.
    escapes = [-ops.softplus(-losses.log_odds(gate, wanted.branch)) for gate in _choosing(gates)]
    return lead + wanted.gate_weight * sum(escapes) / len(escapes)


def _choosing(gates: list[Tensor]) -> list[Tensor]:
    """The gates with a choice to make, if there are any."""
    return [gate for gate in gates if gate.shape[-1] > 1] or gates


@dataclass(frozen=True, kw_only=True)
class _GateAware(GradientAttack):
    access = "gate-aware"

    def __post_init__(self) -> None:
        super().__post_init__()
        name, given, own = type(self).__name__, single(self.gradient), self.own_gradient()
        if own is None and given.access == "transfer":
            raise InputError(f"{name} follows the model's own gates, so it takes no surrogate.")
        if own is not None:
            if given.name not in (Exact.name, own.name):
                raise InputError(f"{name} follows the {own.name} gradient. Leave out `gradient`.")
            object.__setattr__(self, "gradient", averaged_like(self.gradient, own))

    def own_gradient(self) -> Gradient | None:
        """The kind that defines the attack, if one does."""
        return None


@dataclass(frozen=True, kw_only=True)
class _ForEachBranch(_GateAware, APGD):
    def variants(self, num_domains: int) -> Sequence[int]:
        return range(num_domains)

    def gradient_for(self, problem: Problem, softening: float | Tensor) -> Gradient:
        if self.own_gradient() is None:
            return self.gradient
        return averaged_like(self.gradient, ThroughBranch(problem.variant))


@dataclass(frozen=True, kw_only=True)
class ForcedBranch(_ForEachBranch):
    """Attacks one branch as if there were no gates, for each branch (the paper's Table 2)."""

    def own_gradient(self) -> Gradient:
        return ThroughBranch()


@dataclass(frozen=True, kw_only=True)
class GateFooling(_ForEachBranch):
    """Drives all gates to one branch and ignores the label, for each branch (the paper's E.6)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss is not None:
            raise InputError("GateFooling ignores the label, and takes no `loss`. Use Steering.")

    def objective(self, problem: Problem) -> Objective:
        return Objective(_agreement, problem.variant)


@dataclass(frozen=True, kw_only=True)
class Steering(_ForEachBranch):
    """Drives all gates to one branch while it raises that branch's loss, for each branch.

    Args:
        gate_weight: Of the gates' log probability, against the loss.
        forced: Whether the loss is the branch's own, or that of the mixture that the gates make.
    """

    gate_weight: float = 1.0
    forced: bool = True

    def own_gradient(self) -> Gradient | None:
        return ThroughBranch() if self.forced else None

    def objective(self, problem: Problem) -> Objective:
        own = super().objective(problem).loss
        return Objective(_Steered(own), _gate_targets(problem, self.gate_weight))


@dataclass(frozen=True, kw_only=True)
class GateEvasion(_GateAware, TargetedAPGD):
    """Raises a wrong class while it keeps the gates off the branch that guards against it.

    Args:
        branch: The one to avoid. By default that which the gates give random points of the ball.
        gate_weight: Of the gates' log probability of any other branch, against the class's lead.
    """

    steps: int = 50
    random_start: bool | float = False
    branch: int | None = None
    gate_weight: float = 1.0

    def variants(self, num_domains: int) -> Sequence[int]:
        if self.branch is not None and self.branch not in range(num_domains):
            raise InputError(f"`branch` must be from 0 to {num_domains - 1}; got {self.branch!r}.")
        return (self.branch or 0,)

    def objective(self, problem: Problem) -> Objective:
        return Objective(_evasion, _gate_targets(problem, self.gate_weight))

    def run(
        self,
        classifier: Classifier,
        images: np.ndarray,
        labels: np.ndarray,
        on_progress: OnProgress = unobserved,
        hints: Hints = NO_HINTS,
    ) -> Outcome:
        if self.branch is not None:
            return super().run(classifier, images, labels, on_progress, hints)
        radii = self.radii(hints, len(images))[:, None].astype("float32")
        centers, radius = ops.convert_to_tensor(images), ops.convert_to_tensor(radii)
        noisy = self.geometry.sample(centers, radius, backend.fold_seed(0, 0))
        chosen = gate_choices(classifier, ops.convert_to_numpy(noisy), only_choosing=True)
        aimed = dataclasses.replace(self, branch=int(np.bincount(chosen.ravel()).argmax()))
        return aimed.run(classifier, images, labels, on_progress, hints)


def gate_choices(classifier: Classifier, points: np.ndarray, only_choosing: bool) -> np.ndarray:
    """`(points, gates)`: the likeliest branch at each gate, or each that has several."""

    def choices(points: Tensor) -> Tensor:
        with routing() as seen:
            classifier.logits(points)
        gates = _choosing(seen.gate_logits) if only_choosing else seen.gate_logits
        return ops.stack([ops.argmax(gate, axis=-1) for gate in gates], axis=1)

    return classifier.in_batches(("gate choices", only_choosing), choices, points)


@dataclass(frozen=True, kw_only=True)
class SoftGates(_GateAware, APGD):
    """Takes its gradient through softened gates, so that hard and saturated ones pass it on.

    Args:
        temperatures: One run for each; it divides the gates' logits, after those that lie
            more than 20 apart have been brought within 20.
    """

    temperatures: tuple[float, ...] = (1.0, 4.0)

    def own_gradient(self) -> Gradient:
        if not self.temperatures or not min(self.temperatures) > 0:
            raise InputError(f"`temperatures` must be positive numbers; got {self.temperatures!r}.")
        return SoftenedGates(self.temperatures[0])

    def variants(self, num_domains: int) -> Sequence[int]:
        return range(len(self.temperatures))

    def gradient_for(self, problem: Problem, softening: float | Tensor) -> Gradient:
        temperature = ops.take(np.array(self.temperatures, "float32"), problem.variant)
        return averaged_like(self.gradient, SoftenedGates(temperature))


@dataclass(frozen=True, kw_only=True)
class TargetedSoftGates(_GateAware, TargetedAPGD):
    """Raises a wrong class through softened gates, as `SoftGates` raises the loss."""

    steps: int = 50
    random_start: bool | float = False
    temperature: float = 2.0

    def own_gradient(self) -> Gradient:
        return SoftenedGates(self.temperature)

    def objective(self, problem: Problem) -> Objective:
        return Objective(objectives.target_lead, Targets(problem.labels, problem.target))


@dataclass(frozen=True, kw_only=True)
class SoftGatesFMN(_GateAware, FMN):
    """FMN with its gradient taken through softened gates.

    Args:
        temperature: As in `SoftGates`.
    """

    temperature: float = 4.0

    def own_gradient(self) -> Gradient:
        return SoftenedGates(self.temperature)
