"""Gate-aware attacks that aim at one wrong class at a time, and start at the image.

A random start is noise that a gate detects. The run then stays in the branch made for that noise,
and misses the other branches' weaknesses.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.apgd import TargetedAPGD
from gbn_keras.attacks.base import Network, OnProgress, Outcome, Problem
from gbn_keras.attacks.gate_aware import USUAL_LOGIT_SCALE, real_logits, softening
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.layers.routing import Routing, routing


@dataclass(frozen=True, kw_only=True)
class GateEvasion(TargetedAPGD):
    """Raises a wrong class while it keeps the gates off the branch that guards against it.

    Args:
        branch: The one to avoid. By default that which the gates give random points of the ball.
        gate_weight: Of the gates' log probability of any other branch, against the class's lead.
    """

    steps: int = 50
    random_start: bool | float = False
    branch: int | None = None
    gate_weight: float = 1.0

    access = "gate-aware"

    def run(
        self, victim: Classifier, images: np.ndarray, labels: np.ndarray, on_progress: OnProgress
    ) -> Outcome:
        if self.branch is not None:
            if self.branch not in range(victim.num_domains):
                raise InputError(
                    f"`branch` must be from 0 to {victim.num_domains - 1}; got {self.branch!r}."
                )
            return super().run(victim, images, labels, on_progress)
        aimed = dataclasses.replace(self, branch=self._branch_for_noise(victim, images))
        return aimed.run(victim, images, labels, on_progress)

    def _branch_for_noise(self, victim: Classifier, images: np.ndarray) -> int:
        geometry = self.geometry

        def choices(points: Tensor, radius: Tensor) -> Tensor:
            with routing() as seen:
                victim.logits(geometry.sample(points, radius, backend.fold_seed(0, 0)))
            return ops.stack([ops.argmax(gate, axis=-1) for gate in _real_gates(seen)], axis=1)

        radius = np.full((len(images), 1), self.radius, "float32")
        chosen = victim.in_batches(("noise", self.norm), choices, images, radius)
        return int(np.bincount(chosen.ravel()).argmax())

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        with routing() as seen:
            logits = network.logits(point)
        scaled = logits * (USUAL_LOGIT_SCALE / problem.logit_scale)
        lead = losses.targeted_margin(scaled, problem.labels, problem.aim)
        avoided = problem.labels * 0 + (self.branch or 0)
        # The log of one minus the branch's probability.
        escapes = [-ops.softplus(-losses.log_odds(gate, avoided)) for gate in _real_gates(seen)]
        return lead + self.gate_weight * sum(escapes) / len(escapes), logits


@dataclass(frozen=True, kw_only=True)
class TargetedSoftGates(TargetedAPGD):
    """Raises a wrong class through softened gates, as `SoftGates` raises the loss."""

    steps: int = 50
    random_start: bool | float = False
    temperature: float = 2.0

    access = "gate-aware"
    passes_per_step = 4

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        with routing(temperature=softening(self.temperature)):
            logits = network.logits(point)
        lead = losses.targeted_margin(logits, problem.labels, problem.aim)
        return lead, real_logits(network, point)


def _real_gates(seen: Routing) -> list[Tensor]:
    """Those with a choice to make, if there are any."""
    return [gate for gate in seen.gate_logits if gate.shape[-1] > 1] or seen.gate_logits
