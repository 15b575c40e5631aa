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


class Targets(NamedTuple):
    labels: Tensor
    classes: Tensor  # to reach, or `losses.UNTARGETED`


def target_lead(logits: Tensor, gates: list[Tensor], targets: Targets) -> Tensor:
    """The target class's lead; without a target, the log odds of any mistake."""
    is_untargeted = ops.equal(targets.classes, losses.UNTARGETED)
    lead = losses.targeted_margin(logits, *targets)
    return ops.where(is_untargeted, losses.log_odds(logits, targets.labels), lead)


def untargeted_lead(logits: Tensor, gates: list[Tensor], targets: Targets) -> Tensor:
    return losses.margin(logits, targets.labels)


def targeted_dlr(logits: Tensor, gates: list[Tensor], targets: Targets) -> Tensor:
    """The difference of logits ratio. It needs four classes; with fewer it is the margin."""
    lead = losses.targeted_margin(logits, *targets)
    if logits.shape[-1] < 4:
        return lead
    top = ops.top_k(logits, 4)[0]
    spread = top[:, 0] - (top[:, 2] + top[:, 3]) / 2
    return lead / ops.where(spread > 0, spread, 1.0)


@dataclass(frozen=True)
class OfLabels:
    """A user's loss of logits and labels."""

    loss: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, logits: Tensor, gates: list[Tensor], targets: Targets) -> Tensor:
        return self.loss(logits, targets.labels)


_SHARED = (target_lead, untargeted_lead, targeted_dlr)


def shared(objective: Objective) -> Objective:
    """The same objective. The usual ones become one loss, so that one trace serves them all."""
    if objective.loss not in _SHARED:
        return objective
    choice = np.full(len(objective.data.labels), _SHARED.index(objective.loss), "int32")
    return Objective(_chosen, (objective.data, choice))


def _chosen(logits: Tensor, gates: list[Tensor], data: tuple[Targets, Tensor]) -> Tensor:
    targets, choice = data
    # An unchosen loss must not reach the gradient even as 0 times infinity.
    values = [
        loss(ops.where(ops.equal(choice, number)[:, None], logits, 0.0), gates, targets)
        for number, loss in enumerate(_SHARED)
    ]
    return losses.logit_of(ops.stack(values, axis=1), choice)
