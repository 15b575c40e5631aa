"""Gated Batch Normalization's training: the paper's Algorithm 2."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import keras

from gbn_keras.attacks.ascent import AscentAttack
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class GBN(Method):
    """Clean images train branch 0. Each norm's attack runs through its own branch and trains it.

    As in the authors' program, PGD by default stops early, and starts at random only in l2.
    """

    random_start: bool | float | None = None  # type: ignore[assignment]
    early_stop: bool | None = None  # type: ignore[assignment]

    normalization = "gbn"
    caveat = "Note: attacks that steer its gates break the paper's gbn. gbn-hardened does better."

    def training_attack(self, norm: str) -> AscentAttack:
        attack = super().training_attack(norm)
        changes: dict[str, Any] = {"early_stop": self.early_stop is not False}
        if self.random_start is None and self.attack != "shrinking-pgd":
            changes["random_start"] = norm == "l2"
        return dataclasses.replace(attack, **changes)

    def examples(self, step: Step) -> dict[str, Examples]:
        batches = {"clean": Examples(step.images, 0)}
        for norm in step.threat.norms:
            domain = step.threat.domain(norm)
            batches[norm] = Examples(step.attack(norm, domain), domain)
        return batches
