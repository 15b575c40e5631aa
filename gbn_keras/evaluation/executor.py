"""How batches of work are handed out. The record is what remembers their results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np


class BatchResult(NamedTuple):
    """What one attack found on one batch of images.

    Attributes:
        rows: The images that it broke.
        images: Their adversarial examples.
        predicted: The classes that the model gave those.
        margins: For each image of the batch, the best wrong class's lead at the attack's end.
        passes: For each image of the batch, what was spent on it.
        without_start: How many images it found no starting point for.
        is_finished: False if time ran out.
    """

    rows: np.ndarray
    images: np.ndarray
    predicted: np.ndarray
    margins: np.ndarray
    passes: np.ndarray
    without_start: int = 0
    is_finished: bool = True


Work = Callable[[], BatchResult]


class Executor(Protocol):
    """Runs batches, and may share them among devices and machines."""

    slots: int  # batches that it can run at once

    def run(self, batches: Sequence[Work]) -> list[BatchResult]:
        """The results, in order. The batches are independent of each other."""


class SerialExecutor:
    slots = 1

    def run(self, batches: Sequence[Work]) -> list[BatchResult]:
        return [work() for work in batches]
