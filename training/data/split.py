"""The values that every source produces."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gbn_core.errors import InputError

ImageShape = tuple[int, int, int]
Reader = Callable[[np.ndarray], np.ndarray]
Indices = Sequence[int] | np.ndarray | slice

_VALUES_DIGESTED_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled images in a fixed order. Pixels are fetched only when asked for.

    `read` maps some of `positions` to their images, as uint8 or as floats in [0, 1]. `names`
    holds the file at each position, if they come from files. `identities` holds a number at each
    position, which identical images share. `reader_for` gives `read` under another resize rule.
    """

    read: Reader
    positions: np.ndarray
    labels: np.ndarray
    image_shape: ImageShape
    names: np.ndarray | None = None
    identities: np.ndarray | None = None
    reader_for: Callable[[str], Reader] | None = None

    def image_numbers(self) -> np.ndarray:
        """A number for each example, the same for identical images."""
        return self.positions if self.identities is None else self.identities[self.positions]

    def count_different(self) -> int:
        """How many images there are, if copies count once."""
        return len(np.unique(self.image_numbers()))

    def file_names(self) -> list[str]:
        return [""] * len(self) if self.names is None else self.names[self.positions].tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def images(self, indices: Indices) -> np.ndarray:
        """Returns float32 images in [0, 1], of shape (n, height, width, channels)."""
        positions = self.positions[_as_index(indices)]
        if not len(positions):
            return np.empty((0, *self.image_shape), np.float32)
        return to_unit_range(self.read(positions))

    def take(self, indices: Indices) -> "Split":
        """Returns these examples, in this order, without reading or copying any image."""
        index = _as_index(indices)
        return replace(self, positions=self.positions[index], labels=self.labels[index])

    def resized_by(self, rule: str) -> "Split":
        return replace(self, read=self.reader_for(rule)) if self.reader_for else self


@dataclass(frozen=True)
class Labelling:
    """How the classes of the data became labels.

    Attributes:
        names: For each label.
        labels: By the name that a class has in the data.
        basis: What they were matched by.
    """

    names: tuple[str, ...]
    labels: dict[str, int]
    basis: str

    def of(self, classes: Sequence[str]) -> np.ndarray:
        """Their labels, with -1 for a class that has no images."""
        return np.array([self.labels.get(name, -1) for name in classes], np.int32)


@dataclass(frozen=True)
class Data:
    """A data set, and what was found on loading it.

    Attributes:
        resized: What went through `resize_rule`, if anything did.
        layout: One sentence on how the source was read.
        left_out: The reason for each file, folder or array row that is not used.
        notes: Sentences on copies and bit depths.
        test_fault: Why `test` can give no true figure, and the remedy, if that is so.
        bit_depth: How many bits the values of its 16-bit files use, if it has such files.
        is_our_split: Whether the test images are files that were set aside by their names.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    image_shape: ImageShape
    resize_rule: str
    labelling: Labelling
    resized: str | None = None
    layout: str = ""
    left_out: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    test_fault: str | None = None
    bit_depth: int | None = None
    is_our_split: bool = False


def require_test(data: Data) -> None:
    """Refuses data that has no test images apart from its training images."""
    if data.test_fault:
        raise InputError(data.test_fault)


def digest(split: Split) -> str:
    """Returns the SHA-256 of the pixels and labels in order, whatever they were read from."""
    content = hashlib.sha256(np.array([len(split), *split.image_shape], "<i8").tobytes())
    content.update(split.labels.astype("<i4").tobytes())
    step = max(1, _VALUES_DIGESTED_AT_ONCE // math.prod(split.image_shape))
    for start in range(0, len(split), step):
        images = split.images(slice(start, start + step))
        content.update(to_sixteen_bits(images).tobytes())
    return content.hexdigest()


def to_sixteen_bits(images: np.ndarray) -> np.ndarray:
    """At 16 bits, x / 255 and x * (1 / 255) are the same pixel."""
    return np.rint(images * 65535).astype("<u2")


def to_unit_range(pixels: np.ndarray) -> np.ndarray:
    floats = pixels.astype(np.float32)
    return floats / 255 if pixels.dtype == np.uint8 else floats


def _as_index(indices: Indices) -> np.ndarray | slice:
    if isinstance(indices, slice):
        return indices
    return np.asarray(indices) if len(indices) else slice(0)
