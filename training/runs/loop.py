"""The epochs of a run, on either backend. Unlike `fit`, it resumes in mid-epoch."""

import contextlib
import csv
import io
import json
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
from gbn_cli.loading import load_model
from gbn_core.destination import write_text
from gbn_core.errors import InputError
from gbn_keras.fitting import statistics
from gbn_keras.fitting.lag import catch_up
from gbn_keras.fitting.state import packed, unpack_into
from training.data import Split, digest
from training.data.batches import Batch, batches
from training.recipes import Recipe
from training.runs import checkpoints
from training.runs.compiled_steps import CompiledSteps
from training.runs.progress import EpochProgress

# Enough for all of CIFAR-10. Of more, an even sample tells whether the images have changed.
DIGESTED_VALUES = 2**28


@dataclass
class Loop:
    compiled: CompiledSteps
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
        model = self.model
        model.begin_training(self.recipe.epochs, self.steps)
        self.saved_at = time.monotonic()
        with _noting_signals() as self.signals:
            while self.position.epoch < self.recipe.epochs:
                self._epoch()
        logs = self.position.history[-1]
        last_statistics = statistics.packed_statistics(model.classifier)
        warnings = model.end_training(self.cluster.say)
        figures, gap = catch_up(
            model.classifier,
            logs,
            last_statistics,
            self._renew_statistics,
            self._validate_again,
            self.cluster.say,
        )
        logs |= figures
        self._keep_saved_weights()
        self._write_history()
        return [gap, *warnings] if gap else warnings

    def _renew_statistics(self) -> statistics.Inference:
        """No checkpoint holds them, so a run that goes on trains as an unbroken one would."""
        inference = None
        if self.cluster.is_chief:
            inference = statistics.renew_if_lagging(self.model, self._batches(self.recipe.epochs))
        counts = json.loads(self.cluster.from_chief(json.dumps(inference).encode()))
        inference = statistics.Inference(*counts)
        self._follow_chief(
            statistics.moving_statistics(self.model.classifier), inference.is_renewed
        )
        return inference

    def _validate_again(self) -> dict[str, float]:
        logs = self._validation_logs()
        self.cluster.say(f"Clean validation accuracy is now {logs['val_clean_accuracy']:.0%}.")
        return logs

    def _keep_saved_weights(self) -> None:
        """The report must be of the saved model, also where an older release saved it."""
        path = self.folder / "model.keras"
        if is_saved := self.cluster.is_chief and path.exists():
            # `load_weights` goes by paths, which may differ in a copy for another precision.
            self.model.classifier.set_weights(load_model(path).function.get_weights())
        self._follow_chief(self.model.classifier.weights, is_saved)

    def _follow_chief(self, variables: list[Any], has_changed: bool) -> None:
        """Gives every machine the chief's values, if it has changed them."""
        if content := self.cluster.from_chief(packed(variables) if has_changed else b""):
            unpack_into(variables, content)

    def _batches(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        recipe = self.recipe
        return batches(
            self.train, recipe.batch_size, epoch=epoch, start=start, **recipe.batch_options
        )

    def _restore(self) -> checkpoints.Position:
        is_chief = self.cluster.is_chief
        content = checkpoints.newest_intact(self.folder / "checkpoints") if is_chief else b""
        content = self.cluster.from_chief(content)
        interval = math.ceil(len(self.train) * math.prod(self.train.image_shape) / DIGESTED_VALUES)
        sample = digest(self.train.take(slice(None, None, interval)))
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
            model.begin_epoch(position.epoch)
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
            self._save_or_stop(*np.asarray(votes))

        logs = model.get_metrics_result()
        model.end_epoch()
        if (recipe.epochs - position.epoch - 1) % (recipe.validate_every or 1) == 0:
            logs |= self._validation_logs()
        logs = {name: float(value) for name, value in logs.items()}
        self._require_finite("A weight", model.classifier.get_weights())
        model.note_validation(position.epoch, logs)
        progress.finish(logs)
        if model.has_collapsed:
            self.cluster.say("Training has collapsed. It goes on, in case it recovers.")
        row = {"epoch": position.epoch + 1, **logs, "seconds": round(time.monotonic() - began, 2)}
        self.position = checkpoints.Position(
            position.data_digest, position.epoch + 1, history=[*position.history, row]
        )
        self._save()
        self._write_history()
        self._save_or_stop(False, any(self.cluster.gather(bytes(self.signals))))

    def _validation_logs(self) -> dict[str, float]:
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
