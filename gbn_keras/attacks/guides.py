"""Where an attack gets its direction from. Whatever the guide, the logits are the real model's."""

from typing import NamedTuple

import numpy as np
from keras import ops

from gbn_keras import gradients
from gbn_keras.attacks import losses
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier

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

    kind = {
        "model": gradients.Exact(),
        "smoothed": gradients.SoftenedActivations(softness),
        "soft-gates": gradients.SoftenedGates(1 + (HOTTEST - 1) * softness),
        "surrogate": gradients.Surrogate(),
        "straight-through": gradients.StraightThrough(),
        "past-front": gradients.SkipPreprocessing(),
    }[guide]
    found = kind(victim, _loss, points, (labels, aims))
    return Bearing(found.gradient, found.logits)


def _loss(logits: Tensor, gates: list[Tensor], data: Tensor) -> Tensor:
    return aimed_loss(logits, *data)
