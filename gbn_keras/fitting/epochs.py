"""The work between steps: epoch boundaries, averaging, and keeping the best weights."""

import warnings
from typing import Any

import keras
import numpy as np


class EpochKeeper(keras.callbacks.Callback):
    """`AdversarialModel.fit` runs this before any other callback.

    Args:
        hides_validation: Whether validation is on training images, only to watch for a collapse.
    """

    def __init__(self, hides_validation: bool = False) -> None:
        super().__init__()
        self.hides_validation = hides_validation
        self.is_mid_epoch = False

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        model.clock.set_length(self.params["epochs"], self.params["steps"], model.optimizer)
        model.memory.begin_run(self.params["epochs"])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        model = self.model
        if model.average is not None:
            model.average.show(False)
        model.clock.enter_epoch(epoch)
        model.memory.begin_epoch()
        if model.gate_tally is not None:
            model.gate_tally.begin_epoch()
        self.is_mid_epoch = True

    def on_test_begin(self, logs: Any = None) -> None:
        # Keras validates before `on_epoch_end`, and must see the weights that the epoch ends with.
        if self.is_mid_epoch:
            model = self.model
            model.clock.end_epoch()
            model.memory.end_epoch()
            if model.average is not None:
                model.average.show(True)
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
        if "val_clean_accuracy" in logs:
            model.clock.note_accuracy(logs["val_clean_accuracy"], model.optimizer)
        if "val_union_accuracy" in logs:
            if model.best is not None:
                model.best.offer(logs["val_union_accuracy"], epoch + 1)
            if model.guard is not None:
                one_step, iterative = logs["val_one_step_accuracy"], logs["val_union_accuracy"]
                images = int(model.accuracies["union"].count.numpy())
                model.guard.inspect(
                    logs["val_clean_accuracy"], one_step, iterative, images, epoch + 1
                )
        for name in [name for name in logs if self.hides_validation and name.startswith("val_")]:
            del logs[name]

    def on_train_end(self, logs: Any = None) -> None:
        if self.params["verbose"] and self.model.gate_accuracies:
            print(self.model.gate_tally.summary())
        for warning in self.conclude():
            warnings.warn(warning, stacklevel=2)

    def conclude(self) -> list[str]:
        """Gives the classifier the weights that it should end with, and returns any warnings."""
        model, found = self.model, []
        if model.best is not None:
            model.best.restore()
        if model.guard is not None:
            found.append(model.guard.settle(may_restore=model.best is None))
        if model.gate_tally is not None:
            found.append(model.gate_tally.warning())
        return [warning for warning in found if warning]
