"""Where an attack gets its direction from. Whatever the guide, the logits are the real model's."""

from typing import NamedTuple

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.gate_aware import real_logits, softening
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.layers.routing import routing

UNTARGETED = -1
DETOURS = ("straight-through", "past-front")
# The gates' temperature at a softness of 1.
HOTTEST = 7.0


class Bearing(NamedTuple):
    gradient: Tensor
    logits: Tensor


def aimed_loss(logits: Tensor, labels: Tensor, aims: Tensor) -> Tensor:
    """The aimed class's lead, or the log odds of any mistake where the aim is `UNTARGETED`."""
    aimed = losses.targeted_margin(logits, labels, aims)
    return ops.where(ops.equal(aims, UNTARGETED), losses.log_odds(logits, labels), aimed)


def bearing(
    victim: Classifier,
    guide: str,
    points: np.ndarray,
    labels: np.ndarray,
    aims: np.ndarray,
    softness: float,
) -> Bearing:
    """Toward each aimed class, or any wrong one. Each guide is traced once, for all norms."""

    def compute(points: Tensor, labels: Tensor, aims: Tensor, softness: Tensor) -> Bearing:
        def objective(at: Tensor) -> tuple[Tensor, Tensor]:
            if guide == "soft-gates":
                with routing(temperature=softening(1 + (HOTTEST - 1) * softness)):
                    softened = victim.logits(at)
                return aimed_loss(softened, labels, aims), real_logits(victim, at)
            logits = victim.logits(at, detour=None if guide == "model" else guide)
            return aimed_loss(logits, labels, aims), logits

        if guide in ("smoothed", *DETOURS) and not victim.attacked.source.has_own_detours:
            return Bearing(*backend.detour(guide, objective, points, victim.image_shape, softness))
        return Bearing(*backend.input_gradient(objective, points))

    if guide == "surrogate":
        # The two are compiled apart, since each may be replaced while the other stays.
        assert victim.surrogate is not None
        borrowed = bearing(victim.surrogate, "model", points, labels, aims, softness)
        return borrowed._replace(logits=victim.predict_logits(points))
    compiled = victim.compiled(("guide", guide), compute)
    with victim.attacked.source.softened_by(softness):
        return compiled(points, labels, aims, np.float32(softness))
