"""Adversarial training in one norm (Madry et al., 2018): the paper's P1, P2 and Pinf."""

from dataclasses import dataclass

import keras

from gbn_core.errors import InputError
from gbn_keras.methods.avg import AVG
from gbn_keras.threat import ThreatModel


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class PGD(AVG):
    """Half clean, and half adversarial in the threat's one norm."""

    def check(self, threat: ThreatModel) -> None:
        if len(threat.norms) > 1:
            raise InputError(
                f"The method pgd trains on one norm; got {', '.join(threat.norms)}. Give one "
                "radius (in a run: --train-norms linf), or use avg."
            )
