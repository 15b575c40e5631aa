"""Keeps each run's most misleading point."""

from typing import NamedTuple

from keras import ops

from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Problem
from gbn_keras.backend import Tensor
from gbn_keras.threat import Norm


class Trial(NamedTuple):
    """A point that an attack tried, and the real model's logits for it."""

    point: Tensor
    logits: Tensor  # (batch, classes), or (batch, passes, classes) of a random model


class Best(NamedTuple):
    point: Tensor
    margin: Tensor
    is_safely_wrong: Tensor


def scored(trial: Trial, labels: Tensor) -> Best:
    """The trial with its mean margin. It is safely wrong only if it is so in every pass."""
    passes = [trial.logits] if len(trial.logits.shape) == 2 else ops.unstack(trial.logits, axis=1)
    margins = ops.stack([losses.margin(logits, labels) for logits in passes])
    safe = losses.SAFE_LEAD * ops.max(ops.abs(ops.stack(passes)), axis=-1)
    return Best(trial.point, ops.mean(margins, axis=0), ops.all(margins > safe, axis=0))


def better(norm: type[Norm], early_stop: bool, problem: Problem, best: Best, trial: Trial) -> Best:
    """`best`, with the trial in each row where it is inside the ball and no less misleading."""
    new = scored(trial, problem.labels)
    # The tolerance is float32's. `check.pulled_inside` makes up for it at the end.
    is_inside = norm.measure(new.point - problem.images) <= problem.radius * (1 + 2e-5) + 1e-7
    wins = ops.logical_and(is_inside[:, 0], new.margin >= best.margin)
    if early_stop:
        # An example that is done keeps its point, however long its batch goes on.
        wins = ops.logical_and(wins, ops.logical_not(best.is_safely_wrong))
    return Best(
        ops.where(wins[:, None], new.point, best.point),
        ops.where(wins, new.margin, best.margin),
        ops.where(wins, new.is_safely_wrong, best.is_safely_wrong),
    )
