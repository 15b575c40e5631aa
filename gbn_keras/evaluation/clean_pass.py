"""Classifies a whole test set, of which only the first images are attacked."""

import functools
import hashlib
import math
import time
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from gbn_core.errors import InputError
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.report import CleanResult
from gbn_keras.evaluation.state import Evaluation

# Few enough that a slow model does not overrun its time by much.
_BATCH = 64


@dataclass(frozen=True)
class WholeTest:
    """A test set that begins with the attacked images.

    Attributes:
        seconds: What its pass may take before the attacks. It gets what they leave of `minutes`.
    """

    images: Images
    labels: np.ndarray
    seconds: float = math.inf


class CleanPass:
    """Reads a batch at a time. The record keeps each batch's answers under its pixels' digest."""

    def __init__(self, evaluation: Evaluation, test: WholeTest, is_shown: bool) -> None:
        self._evaluation, self._test, self._is_shown = evaluation, test, is_shown
        self._predicted: list[int] = evaluation.predicted.tolist()
        self._obstacle: str | None = None

    def advance(self, deadline: float) -> None:
        """Until all are classified, or until `deadline`, in monotonic seconds."""
        images, predicted = self._test.images, self._predicted
        size = min(_BATCH, images.chunk_size)
        with tqdm(
            desc="Classifying the test set",
            total=len(images),
            initial=len(predicted),
            unit=" images",
            disable=not self._is_shown,
            delay=3,
            mininterval=5,
        ) as bar:
            while len(predicted) < len(images) and time.monotonic() < deadline:
                # Batches begin at the same rows however many images are attacked.
                known = len(predicted) % size
                start = len(predicted) - known
                try:
                    points = images[start : start + size]
                except InputError as error:
                    self._obstacle = str(error)
                    return
                name = f"classes by {self._evaluation.classifier.votes} votes of {_digest(points)}"
                classes = self._evaluation.record.fact(
                    name, functools.partial(self._classes, points)
                )
                predicted += classes[known:]
                bar.update(len(points) - known)

    def _classes(self, points: np.ndarray) -> list[int]:
        return self._evaluation.classifier.decisions(points).tolist()

    def result(self) -> CleanResult:
        return CleanResult(self._test.labels, np.array(self._predicted, "int32"))

    def notes(self) -> list[str]:
        done, total = len(self._predicted), len(self._test.images)
        if done == total:
            return []
        reason = self._obstacle or "Time ran out; gbn-evaluate without --minutes classifies all."
        return [
            f"Only {done} of the {total} test images were classified, so there is no clean "
            f"accuracy for the whole test set. {reason}"
        ]


def _digest(points: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(points).data).hexdigest()[:32]
