"""Warns when a callback sets a learning rate that the method's schedule then overwrites."""

import warnings
from typing import Any

import keras

from gbn_keras.methods.schedules import Schedule


def watching_the_rate(callbacks: list[Any], schedule: Schedule) -> list[Any]:
    """The callbacks, between two that see whether they change the rate."""
    if not callbacks or schedule in ("constant", "plateau"):
        return callbacks
    before = _Reader()
    return [before, *callbacks, _Comparer(before, schedule)]


class _Reader(keras.callbacks.Callback):
    def look(self) -> None:
        self.rate = _rate(self.model)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.look()

    def on_train_begin(self, logs: Any = None) -> None:
        self.look()

    on_train_batch_end = on_epoch_begin = on_epoch_end = on_train_batch_begin


class _Comparer(_Reader):
    def __init__(self, before: _Reader, schedule: Schedule) -> None:
        super().__init__()
        self.before, self.schedule, self.has_warned = before, schedule, False

    def look(self) -> None:
        if not self.has_warned and _rate(self.model) != self.before.rate:
            self.has_warned = True
            warnings.warn(
                f"A callback changed the learning rate, and the method's {self.schedule} schedule "
                'overwrites that at every step. Drop the callback, or set schedule="constant".',
                stacklevel=2,
            )


def _rate(model: keras.Model) -> float:
    return float(keras.ops.convert_to_numpy(model.optimizer.learning_rate))
