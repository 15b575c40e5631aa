"""Mixture Batch Normalization (Xie and Yuille, 2020), with the paper's two-way gate."""

from dataclasses import dataclass

import keras

from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.step import Step
from gbn_keras.threat import ThreatModel


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class MBN(Method):
    """Two gated branches: one for clean images, and one for the attacks in all norms."""

    normalization = "gbn"

    def num_domains(self, threat: ThreatModel) -> int:
        return 2

    def examples(self, step: Step) -> dict[str, Examples]:
        attacked = {norm: Examples(step.attack(norm, 1), 1) for norm in step.threat.norms}
        return {"clean": Examples(step.images, 0), **attacked}
