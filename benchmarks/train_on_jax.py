"""Trains what `benchmarks.packing` put in a folder. It needs no TensorFlow and no network.

Repeat it until it says that it has finished. Each call stops within `--minutes`, and leaves
`state.npz` for the next. The last leaves `trained.npz`.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import gbn_keras as gbn  # isort: skip  (it sets the backend up)
import keras
import numpy as np

from benchmarks import stored_images
from benchmarks.twin_method import PlainTwin
from gbn_core.destination import staged
from training.runs.precision import training_in


class Augmented(keras.utils.PyDataset):
    """Whole batches, shifted and mirrored, as a function of the seed and the epoch."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, job: dict[str, Any]) -> None:
        super().__init__(workers=2)
        self.labels, self.job, self.epoch = labels, job, 0
        padding = [(0, 0), *[(job["crop"], job["crop"])] * 2, (0, 0)]
        self.windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(images, padding), images.shape[1:], (1, 2, 3)
        )

    def __len__(self) -> int:
        return len(self.labels) // self.job["batch_size"]

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        size, seed = self.job["batch_size"], [self.job["seed"], self.epoch]
        rows = np.random.default_rng(seed).permutation(len(self.labels))[index * size :][:size]
        random = np.random.default_rng([*seed, index + 1])
        top, left = random.integers(2 * self.job["crop"] + 1, size=(2, size))
        images = self.windows[rows, top, left, 0]
        mirrored = self.job["flip"] & (random.random(size) < 0.5)
        images[mirrored] = images[mirrored, :, ::-1]
        return images, self.labels[rows]

    def on_epoch_end(self) -> None:
        self.epoch += 1


class _StopInTime(keras.callbacks.Callback):
    def __init__(self, deadline: float) -> None:
        super().__init__()
        self.deadline, self.last, self.epochs_done = deadline, time.monotonic(), 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        now = time.monotonic()
        logs["seconds"] = now - self.last
        self.model.stop_training = now + logs["seconds"] > self.deadline
        self.last, self.epochs_done = now, epoch + 1


def _classifier(folder: Path, job: dict[str, Any]) -> keras.Model:
    classifier = keras.saving.deserialize_keras_object(job["classifier"])
    if (folder / "start.weights.h5").exists():
        classifier.load_weights(folder / "start.weights.h5")
        return classifier
    with np.load(folder / "fixed.npz") as fixed:
        for number, values in fixed.items():
            classifier.weights[int(number)].assign(values)
    return classifier


def _fit(classifier: keras.Model, folder: Path, job: dict[str, Any], timer: _StopInTime) -> Any:
    method, optimizer = (
        keras.saving.deserialize_keras_object(job[name], {"PlainTwin": PlainTwin})
        for name in ("method", "optimizer")
    )
    threat, state = gbn.ThreatModel(**job["radii"]), folder / "state.npz"
    model = gbn.AdversarialModel(classifier, threat, method, seed=job["seed"])
    model.compile(optimizer)
    variables = [*model.variables, *optimizer.variables]
    batches = Augmented(*stored_images.read(folder / "train.npz"), job)
    if state.exists():
        with np.load(state) as stored:
            timer.epochs_done = batches.epoch = int(stored["epochs"])
            for index, variable in enumerate(variables):
                variable.assign(stored[f"arr_{index}"])
    validation = stored_images.read(folder / "validation.npz")
    history = model.fit(
        batches,
        epochs=job["epochs"],
        initial_epoch=timer.epochs_done,
        validation_data=validation,
        validation_batch_size=len(validation[0]),
        validation_freq=job["validate_every"] or 1,
        callbacks=[timer],
        verbose=2,
    ).history
    with staged(state, may_replace=True) as draft:
        np.savez(draft, *(each.numpy() for each in variables), epochs=timer.epochs_done)
    return history


def train(folder: Path, minutes: float = math.inf) -> dict[str, Any]:
    """One piece of the run."""
    timer = _StopInTime(time.monotonic() + 60 * minutes)
    job = json.loads((folder / "job.json").read_text())
    keras.utils.set_random_seed(job["seed"])
    classifier = _classifier(folder, job)
    with training_in(classifier, "float32" if job["precision"] == "auto" else job["precision"]):
        history = _fit(classifier, folder, job, timer)
    if is_finished := timer.epochs_done >= job["epochs"]:
        np.savez(folder / "trained.npz", *classifier.get_weights())
    return {"epochs": timer.epochs_done, "finished": is_finished, "history": history}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=math.inf, help="for this piece")
    arguments = parser.parse_args()
    result = train(arguments.folder, arguments.minutes)
    (arguments.folder / f"until-epoch-{result['epochs']}.json").write_text(json.dumps(result))
    print("Finished." if result["finished"] else f"Stopped after epoch {result['epochs']}.")


if __name__ == "__main__":
    main()
