"""The epochs of a run. Unlike `fit`, it resumes in mid-epoch and works on several machines."""

import contextlib
import csv
import io
import math
import signal
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gbn_cli.commands import Failure
from gbn_core.destination import write_text
from gbn_core.errors import InputError
from gbn_keras.fitting import statistics
from gbn_keras.fitting.epochs import EpochKeeper
from gbn_keras.fitting.lag import gap_warning, may_lag
from gbn_keras.fitting.state import packed, unpack_into
from training.data import Split, digest
from training.data.batches import batches, reporting_bad_files
from training.recipes import Recipe
from training.runs import checkpoints
from training.runs.progress import EpochProgress
from training.runs.replicas import ReplicatedSteps

# Enough for all of CIFAR-10. Of more, an even sample tells whether the images have changed.
DIGESTED_VALUES = 2**28


@dataclass
class Loop:
    compiled: ReplicatedSteps
    recipe: Recipe
    train: Split
    validation: Split
    folder: Path

    def __post_init__(self) -> None:
        self.model, self.cluster = self.compiled.model, self.compiled.cluster
        self.steps = math.ceil(len(self.train) / self.recipe.batch_size)
        self.position = self._restore()

    def run(self) -> list[str]:
        """Trains to the last epoch, from the newest checkpoint. Returns any warnings."""
        self.keeper = EpochKeeper()
        self.keeper.set_model(self.model)
        self.keeper.set_params({"epochs": self.recipe.epochs, "steps": self.steps})
        self.keeper.on_train_begin()
        self.saved_at = time.monotonic()
        with _noting_signals() as self.signals, reporting_bad_files():
            while self.position.epoch < self.recipe.epochs:
                self._epoch()
        last_statistics = statistics.packed_statistics(self.model.classifier)
        warnings = self.keeper.conclude()
        is_last_epoch = last_statistics == statistics.packed_statistics(self.model.classifier)
        logs = self.position.history[-1]
        if may_lag(logs) and self._renew_statistics():
            logs = logs | self._validation_logs()
            self.cluster.say(f"Clean validation accuracy is now {logs['val_clean_accuracy']:.0%}.")
            if is_last_epoch:
                self.position.history[-1] = logs
        self._keep_saved_weights()
        self._write_history()
        if gap := gap_warning(logs, None):
            warnings.insert(0, gap)
        if self.model.best is not None:
            self.cluster.say(f"Keeping epoch {int(self.model.best.epoch_count.numpy())}.")
        if self.model.gate_tally is not None and self.model.gate_accuracies:
            self.cluster.say(self.model.gate_tally.summary())
        return warnings

    def _renew_statistics(self) -> bool:
        """No checkpoint holds them, so a run that goes on trains as an unbroken one would."""
        inference = None
        if self.cluster.is_chief:
            with reporting_bad_files():
                unseen = self._batches(self.recipe.epochs).as_numpy_iterator()
                inference = statistics.renew_if_lagging(self.model, unseen)
        is_renewed = inference is not None and inference.is_renewed
        if inference is not None and is_renewed:
            self.cluster.say(inference.describe())
        return self._follow_chief(statistics.moving_statistics(self.model.classifier), is_renewed)

    def _keep_saved_weights(self) -> None:
        """The report must be of the saved model, also where an older release saved it."""
        path = self.folder / "model.keras"
        if is_saved := self.cluster.is_chief and path.exists():
            self.model.classifier.load_weights(path)
        self._follow_chief(self.model.classifier.weights, is_saved)

    def _follow_chief(self, variables: list[Any], has_changed: bool) -> bool:
        """Gives every machine the chief's values if it has changed them, and says if it has."""
        if content := self.cluster.from_chief(packed(variables) if has_changed else b""):
            unpack_into(variables, content)
        return bool(content)

    def _batches(self, epoch: int, start: int = 0) -> Any:
        recipe = self.recipe
        return batches(
            self.train,
            recipe.batch_size,
            seed=recipe.seed,
            epoch=epoch,
            start=start,
            crop=recipe.crop,
            flip=recipe.flip,
            balance=recipe.balance,
        )

    def _restore(self) -> checkpoints.Position:
        is_chief = self.cluster.is_chief
        content = checkpoints.newest_intact(self.folder / "checkpoints") if is_chief else b""
        content = self.cluster.from_chief(content)
        stride = math.ceil(len(self.train) * math.prod(self.train.image_shape) / DIGESTED_VALUES)
        sample = digest(self.train.take(slice(None, None, stride)))
        fingerprint = f"{zlib.crc32(self.train.labels.tobytes()):08x}-{sample}"
        if not content:
            return checkpoints.Position(fingerprint)
        position = checkpoints.restore(self.model, content)
        if position.data_digest != fingerprint:
            raise InputError(
                f"The training images in {self.recipe.data} have changed since the run began. "
                "Put them back, or choose another --out."
            )
        self.cluster.say(
            f"Resuming after {position.epoch} epoch(s) and {position.batch} batch(es)."
        )
        return position

    def _epoch(self) -> None:
        recipe, position, model = self.recipe, self.position, self.model
        if position.batch == 0:
            model.reset_metrics()
            self.keeper.on_epoch_begin(position.epoch)
        self.keeper.is_mid_epoch = True
        self.cluster.say(f"Epoch {position.epoch + 1}/{recipe.epochs}")
        progress = EpochProgress(self.steps, position.batch, self.cluster.is_chief)
        began = time.monotonic() - position.seconds
        for images, labels in self._batches(position.epoch, position.batch):
            is_due = time.monotonic() - self.saved_at >= 60 * recipe.checkpoint_minutes
            logs, votes = self.compiled.learn(
                images, labels, np.array([is_due, bool(self.signals)], "float32")
            )
            position.batch += 1
            position.seconds = time.monotonic() - began
            self._require_finite("The loss", [logs["loss"]])
            progress.update(position.batch, logs)
            self._save_or_stop(*votes.numpy())

        logs = model.get_metrics_result()
        if (recipe.epochs - position.epoch - 1) % (recipe.validate_every or 1) == 0:
            logs |= self._validation_logs()
        logs = {name: float(value) for name, value in logs.items()}
        self._require_finite("A weight", model.classifier.get_weights())
        self.keeper.on_epoch_end(position.epoch, logs)
        progress.finish(logs)
        if model.guard is not None and model.guard.is_collapsed:
            self.cluster.say("Training has collapsed. It goes on, in case it recovers.")
        row = {"epoch": position.epoch + 1, **logs, "seconds": round(time.monotonic() - began, 2)}
        self.position = checkpoints.Position(
            position.data_digest, position.epoch + 1, history=[*position.history, row]
        )
        self._save()
        self._write_history()
        self._save_or_stop(False, any(self.cluster.gather(bytes(len(self.signals)))))

    def _validation_logs(self) -> dict[str, float]:
        self.keeper.on_test_begin()
        self.model.reset_metrics()
        for batch in batches(self.validation, self.recipe.batch_size, seed=0, epoch=0):
            self.compiled.validate(*batch, np.zeros(2, "float32"))
        return {
            f"val_{name}": float(value) for name, value in self.model.get_metrics_result().items()
        }

    def _save_or_stop(self, wants_checkpoint: float, wants_stop: float) -> None:
        if wants_checkpoint or wants_stop:
            self._save()
        if wants_stop:
            raise Failure(
                f"Stopped, with a checkpoint. Go on with: --out {self.folder} --resume",
                status=128 + (self.signals or [signal.SIGTERM])[0],
            )

    def _save(self) -> None:
        arrays = checkpoints.snapshot(self.model)
        self._require_finite("A weight", list(arrays.values()))
        if self.cluster.is_chief:
            checkpoints.write(self.folder / "checkpoints", arrays, self.position)
        self.saved_at = time.monotonic()

    def _require_finite(self, subject: str, arrays: list[Any]) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            raise Failure(
                f"{subject} became NaN or infinite in epoch {self.position.epoch + 1}. Earlier "
                "checkpoints are untouched. Start a new run with a lower learning_rate, or with "
                "--precision float32."
            )

    def _write_history(self) -> None:
        if self.cluster.is_chief:
            text = io.StringIO()
            rows = sorted(self.position.history, key=len, reverse=True)
            names = list({name: None for row in rows for name in row})
            # An epoch without validation has no figures for it.
            writer = csv.DictWriter(text, names, restval="nan", lineterminator="\n")
            writer.writeheader()
            writer.writerows(self.position.history)
            write_text(self.folder / "history.csv", text.getvalue())


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Defers the first SIGINT or SIGTERM, so that the step can finish and be saved."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
