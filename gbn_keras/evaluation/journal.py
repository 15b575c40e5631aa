"""How pieces of work are handed out. The record is what remembers them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np


class Finding(NamedTuple):
    """What one attack found on one piece. A journal may keep only the first three.

    Attributes:
        rows: The images that it broke.
        images: Their examples.
        predicted: The classes that the model gave those.
        margins: For each image of the piece, how near it came to falling.
        passes: For each image of the piece, what was spent on it.
    """

    rows: np.ndarray
    images: np.ndarray
    without_start: int
    predicted: np.ndarray | None = None
    margins: np.ndarray | None = None
    passes: np.ndarray | None = None
    is_finished: bool = True


class Journal(Protocol):
    """Where findings come from. It may share the work among machines, or remember it."""

    slots: int  # jobs that it can run at once

    def findings(self, jobs: dict[str, Callable[[], Finding]]) -> list[Finding]:
        """Each job's result. The jobs are independent, and equal names mean equal work."""


class InTurn:
    slots = 1

    def findings(self, jobs: dict[str, Callable[[], Finding]]) -> list[Finding]:
        return [job() for job in jobs.values()]
