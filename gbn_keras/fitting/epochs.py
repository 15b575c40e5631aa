"""Calls an `AdversarialModel`'s epoch hooks from `fit`."""

import warnings
from typing import Any

import keras
import numpy as np


def drop_unmeasured(logs: dict[str, Any]) -> None:
    """Removes from a step's logs each accuracy that has had no example in this epoch."""
    for name in [name for name in logs if name.endswith("_accuracy") and np.isnan(logs[name])]:
        del logs[name]


class EpochCallback(keras.callbacks.Callback):
    """`AdversarialModel.fit` runs this before any other callback.

    Args:
        hides_validation: Whether validation is on training images, only to watch for a collapse.
    """

    # Without this, a hook for each batch would make Keras wait for the device at every step.
    async_safe = True

    def __init__(self, hides_validation: bool = False) -> None:
        super().__init__()
        self.hides_validation = hides_validation
        self.is_mid_epoch = False

    def on_train_begin(self, logs: Any = None) -> None:
        self.model.begin_training(self.params["epochs"], self.params["steps"])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.model.begin_epoch(epoch)
        self.is_mid_epoch = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        drop_unmeasured(logs)

    def on_test_begin(self, logs: Any = None) -> None:
        # Keras validates before `on_epoch_end`, and must see the weights that the epoch ends with.
        if self.is_mid_epoch:
            self.model.end_epoch()
        self.is_mid_epoch = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()
        model = self.model
        # Raising here comes before a later callback can save the bad state over a good one.
        if not model.stop_training and not all(
            np.isfinite(each).all() for each in model.classifier.get_weights()
        ):
            raise FloatingPointError(
                f"The weights became NaN or infinite in epoch {epoch + 1}. Lower the learning rate."
            )
        drop_unmeasured(logs)
        model.note_validation(epoch, logs)
        for name in [name for name in logs if self.hides_validation and name.startswith("val_")]:
            del logs[name]

    def on_train_end(self, logs: Any = None) -> None:
        for warning in self.model.end_training(print if self.params["verbose"] else None):
            warnings.warn(warning, stacklevel=2)
