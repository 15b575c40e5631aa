"""What training remembers besides the classifier. It is all variables, so checkpoints hold it.

Values move between variables through NumPy, because JAX cannot give one buffer to two of them.
"""

from numbers import Real

import keras
import numpy as np
from keras import ops

from gbn_keras.backend import Tensor
from gbn_keras.layers.inspection import float_weights
from gbn_keras.methods.memory import Memory
from gbn_keras.methods.schedules import Schedule, rate_factor


class Clock(Memory):
    """Where training stands, and the learning rate that follows from it."""

    def __init__(self, schedule: Schedule, patience: int) -> None:
        super().__init__()
        self.schedule, self.patience = schedule, patience
        self.step, self.epoch_first_step = (self.add_state(dtype="int") for _ in range(2))
        self.epoch, self.epochs, self.steps_per_epoch = (self.add_state() for _ in range(3))
        self.base_rate = self.add_state()
        self.best_accuracy, self.stalled_epochs = self.add_state(), self.add_state()

    def set_length(
        self, epochs: int, steps_per_epoch: int | None, optimizer: keras.Optimizer
    ) -> None:
        self.epochs.assign(epochs)
        if steps_per_epoch:
            self.steps_per_epoch.assign(steps_per_epoch)
        if float(self.base_rate.numpy()) == 0:
            self.base_rate.assign(ops.convert_to_numpy(optimizer.learning_rate))

    def enter_epoch(self, epoch: int) -> None:
        self.epoch.assign(epoch)
        self.epoch_first_step.assign(self.step.numpy())

    def end_epoch(self) -> None:
        # A stream of unknown length has shown it now.
        self.steps_per_epoch.assign(int(self.step.numpy() - self.epoch_first_step.numpy()))

    def epochs_done(self) -> Tensor:
        """At the middle of this step; at the middle of the epoch while its length is unknown."""
        within = ops.cast(ops.subtract(self.step, self.epoch_first_step), "float32") + 0.5
        share = ops.minimum(within / ops.maximum(self.steps_per_epoch, 1.0), 1.0)
        return ops.where(ops.greater(self.steps_per_epoch, 0), share, 0.5) + self.epoch

    def warmup(self, warmup_epochs: float | Tensor) -> Tensor:
        if isinstance(warmup_epochs, Real) and not warmup_epochs:
            return 1.0
        share = ops.minimum(self.epochs_done() / ops.maximum(warmup_epochs, 1e-9), 1.0)
        return ops.where(ops.greater(self.epochs, 0), share, 1.0)

    def set_learning_rate(self, optimizer: keras.Optimizer) -> None:
        if self.schedule not in ("constant", "plateau"):
            rate = rate_factor(self.schedule, self.epochs_done(), self.epochs) * self.base_rate
            # Outside `fit`, as in `train_on_batch`, there is no length to schedule over.
            is_known = ops.greater(self.base_rate, 0)
            optimizer.learning_rate = ops.where(is_known, rate, ops.copy(optimizer.learning_rate))

    def note_accuracy(self, accuracy: float, optimizer: keras.Optimizer) -> None:
        if self.schedule != "plateau":
            return
        if np.float32(accuracy) > self.best_accuracy.numpy():
            self.best_accuracy.assign(accuracy)
            self.stalled_epochs.assign(0)
        elif self.stalled_epochs.numpy() + 1 < self.patience:
            self.stalled_epochs.assign(self.stalled_epochs.numpy() + 1)
        else:
            optimizer.learning_rate = ops.multiply(optimizer.learning_rate, 0.1)
            self.stalled_epochs.assign(0)


def packed(variables: list[keras.Variable]) -> bytes:
    return b"".join(each.numpy().tobytes() for each in variables)


def unpack_into(variables: list[keras.Variable], content: bytes) -> None:
    start = 0
    for variable in variables:
        old = np.asarray(variable.numpy())
        variable.assign(np.frombuffer(content, old.dtype, old.size, start).reshape(old.shape))
        start += old.nbytes


class WeightCopy(Memory):
    def __init__(self, classifier: keras.Model) -> None:
        super().__init__()
        self.copies = [self.add_state(weight.shape) for weight in float_weights(classifier)]
        self.pairs = lambda: zip(float_weights(classifier), self.copies, strict=True)

    def store(self) -> None:
        for weight, copy in self.pairs():
            copy.assign(weight.numpy())

    def recall(self) -> None:
        for weight, copy in self.pairs():
            weight.assign(copy.numpy())


class WeightAverage(WeightCopy):
    """A moving average of the weights and statistics. Between epochs the classifier holds it."""

    def __init__(self, classifier: keras.Model, decay: float) -> None:
        super().__init__(classifier)
        self.decay = decay
        self.total_weight, self.is_in_classifier = self.add_state(), self.add_state()

    def update(self) -> None:
        # Dividing by the total keeps the initial zeros out of the average.
        total = self.decay * ops.convert_to_tensor(self.total_weight) + (1 - self.decay)
        self.total_weight.assign(total)
        for weight, average in self.pairs():
            average.assign(ops.subtract(weight, average) * ((1 - self.decay) / total) + average)

    def show(self, average: bool) -> None:
        if average != bool(self.is_in_classifier.numpy()) and self.total_weight.numpy() > 0:
            for weight, copy in self.pairs():
                held = weight.numpy()
                weight.assign(copy.numpy())
                copy.assign(held)
            self.is_in_classifier.assign(float(average))


class BestWeights(WeightCopy):
    """The weights of the epoch with the best validation score; the later of equals."""

    def __init__(self, classifier: keras.Model) -> None:
        super().__init__(classifier)
        self.score, self.epoch_count = self.add_state(), self.add_state()

    def offer(self, score: float, epoch_count: int) -> None:
        if np.float32(score) >= self.score.numpy():
            self.score.assign(score)
            self.epoch_count.assign(epoch_count)
            self.store()

    def restore(self) -> int:
        """Returns the epoch's number, from 1; or 0 if none was validated."""
        if epoch_count := int(self.epoch_count.numpy()):
            self.recall()
        return epoch_count
