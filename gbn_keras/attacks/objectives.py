"""Losses in the form that a gradient takes: functions of the logits, the gates' logits and data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from gbn_keras.attacks import losses
from gbn_keras.backend import Tensor


class Objective(NamedTuple):
    """The model is traced once for each `loss`, so whatever varies belongs in `data`."""

    loss: Callable[[Tensor, list[Tensor], Any], Tensor]
    data: Any  # arrays that lead with the batch


class Aim(NamedTuple):
    labels: Tensor
    targets: Tensor


def target_lead(logits: Tensor, gates: list[Tensor], aim: Aim) -> Tensor:
    """The target class's lead; without a target, the log odds of any mistake."""
    is_untargeted = ops.equal(aim.targets, losses.UNTARGETED)
    lead = losses.targeted_margin(logits, *aim)
    return ops.where(is_untargeted, losses.log_odds(logits, aim.labels), lead)


def margin(logits: Tensor, gates: list[Tensor], aim: Aim) -> Tensor:
    return losses.margin(logits, aim.labels)


def targeted_dlr(logits: Tensor, gates: list[Tensor], aim: Aim) -> Tensor:
    return losses.targeted_dlr(logits, *aim)


@dataclass(frozen=True)
class OfLabels:
    """A user's loss of logits and labels."""

    loss: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, logits: Tensor, gates: list[Tensor], aim: Aim) -> Tensor:
        return self.loss(logits, aim.labels)


_SHARED = (target_lead, margin, targeted_dlr)


def shared(objective: Objective) -> Objective:
    """The same objective. The usual ones become one loss, so that one trace serves them all."""
    if objective.loss not in _SHARED:
        return objective
    choice = np.full(len(objective.data.labels), _SHARED.index(objective.loss), "int32")
    return Objective(_chosen, (objective.data, choice))


def _chosen(logits: Tensor, gates: list[Tensor], data: tuple[Aim, Tensor]) -> Tensor:
    aim, choice = data
    # An unchosen loss must not reach the gradient even as 0 times infinity.
    values = [
        loss(ops.where(ops.equal(choice, number)[:, None], logits, 0.0), gates, aim)
        for number, loss in enumerate(_SHARED)
    ]
    return losses.logit_of(ops.stack(values, axis=1), choice)
