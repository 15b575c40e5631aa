"""An evaluation's images, read a few at a time."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gbn_keras.inputs import as_floats

# Of the images that are in memory together.
MOST_IMAGES, FEWEST_IMAGES, MOST_VALUES = 256, 16, 2**22


@dataclass(frozen=True)
class Images:
    """Indexing gives flattened float32 images in [0, 1].

    Attributes:
        read: From row numbers to checked images.
    """

    read: Callable[[np.ndarray], np.ndarray]
    count: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "Images":
        return cls(array.__getitem__, len(array), array.shape[1:])

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        rows = np.arange(self.count)[rows]
        return as_floats(self.read(rows)).reshape(len(rows), int(np.prod(self.shape)))

    def chunks(self, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Row numbers."""
        rows = np.arange(self.count) if rows is None else rows
        return (rows[at : at + self.chunk_size] for at in range(0, len(rows), self.chunk_size))

    @property
    def chunk_size(self) -> int:
        return min(max(MOST_VALUES // int(np.prod(self.shape)), FEWEST_IMAGES), MOST_IMAGES)

    def digest(self, labels: np.ndarray) -> str:
        """Of the first images, as many as there are int32 labels."""
        digest = hashlib.sha256(str((len(labels), *self.shape)).encode())
        for rows in self.chunks(np.arange(len(labels))):
            digest.update(np.ascontiguousarray(self[rows]).data)
        digest.update(np.ascontiguousarray(labels).data)
        return digest.hexdigest()
