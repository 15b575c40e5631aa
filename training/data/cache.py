"""Keeps decoded images, so that a file is decoded once and not in every epoch."""

import math
import shutil
import tempfile
import threading
import weakref

import numpy as np

from training.data.limits import GIB
from training.data.split import ImageShape

# Beyond the first, the pixels move to a temporary file; beyond the second, or half of the free
# disk, the remaining images are decoded again each time.
MOST_BYTES_IN_MEMORY = GIB // 8
MOST_BYTES = 8 * GIB


def _most_bytes() -> int:
    try:
        free = shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:
        free = 0
    return min(MOST_BYTES, max(MOST_BYTES_IN_MEMORY, free // 2))


class PixelCache:
    """The uint8 pixels of `count` images, by position. Threads may share it."""

    def __init__(self, count: int, shape: ImageShape) -> None:
        self._shape, self._size = shape, math.prod(shape)
        self._offsets, self._end, self._limit = np.full(count, -1), 0, _most_bytes()
        self._file = tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY, buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def get(self, position: int) -> np.ndarray | None:
        with self._lock:
            if self._offsets[position] < 0:
                return None
            self._file.seek(self._offsets[position])
            return np.frombuffer(self._file.read(self._size), np.uint8).reshape(self._shape)

    def put(self, position: int, pixels: np.ndarray) -> None:
        with self._lock:
            if self._offsets[position] >= 0 or self._end + self._size > self._limit:
                return
            try:
                self._file.seek(self._end)
                self._file.write(pixels.tobytes())
                is_whole = self._file.seek(0, 2) == self._end + self._size
            except OSError:
                is_whole = False
            if is_whole:
                self._offsets[position], self._end = self._end, self._end + self._size
            else:
                # The disk is full, and checkpoints need the room more.
                self._offsets[:], self._limit = -1, 0
                self._file.close()
