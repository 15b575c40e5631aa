"""One pass over all image files, which finds damage and copies and fills the cache."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from PIL import Image

from gbn_core.errors import InputError
from training.data.cache import PixelCache
from training.data.decoding import (
    OpenImage,
    Rendering,
    Shown,
    decode,
    in_fewest_channels,
    in_mode,
    is_large,
    open_image,
    show,
)
from training.data.file_trees import FileTree
from training.data.threads import in_threads

_THUMBNAIL = (4, 4)
# A draft rounds its size up, which shifts the thumbnail's cells a little.
_THUMBNAIL_TOLERANCE = 16


class Seen(NamedTuple):
    """A sound file. `fingerprint` is of a draft's pixels if `is_draft`, or else of all of them."""

    size: tuple[int, int]
    fingerprint: bytes
    is_draft: bool
    thumbnail: bytes | None
    has_colour: bool
    needed_depth: int | None


class Scan:
    """The files `names`, by position, as `rendering` shows them."""

    def __init__(self, tree: FileTree, names: np.ndarray, rendering: Rendering) -> None:
        self.names, self.rendering = names, rendering
        self.seen: dict[int, Seen] = {}
        self.faults: dict[int, str] = {}
        self._tree = tree
        self._cache = PixelCache(len(names), rendering.shape)

    def read(self, positions: np.ndarray) -> np.ndarray:
        return np.stack([self._pixels(position) for position in positions])

    def look_at(self, positions: Sequence[int]) -> None:
        in_threads(self._look_at, positions, "Reading images")

    def look_for_copies_among(self, positions: Sequence[int]) -> None:
        """Of these files, which are not to be read, decodes those that may equal one seen."""
        sizes = {frozenset(seen.size) for seen in self.seen.values()}
        in_threads(lambda at: self._look_at(at, sizes), positions, "Looking for copies")

    def fingerprints(self) -> dict[int, bytes]:
        """For each sound file, a value that two share just if they show the same pixels.

        Drafts tell most large photos apart. Only those that they do not are decoded in full.
        """
        found = {position: seen.fingerprint for position, seen in self.seen.items()}
        alike = _grouped((found[at], at) for at, seen in self.seen.items() if seen.is_draft)
        repeated = [at for group in alike if len(group) > 1 for at in group]
        encodings = in_threads(self._encoding, repeated, "Comparing files")
        encoding = dict(zip(repeated, encodings, strict=True))
        like_whole = self._drafts_like_whole_images()
        in_doubt = []
        for group in alike:
            versions = _grouped((encoding.get(at, b""), at) for at in group)
            if len(versions) > 1 or group[0] in like_whole:
                in_doubt += versions
        exact = in_threads(self._in_full, [same[0] for same in in_doubt], "Comparing images")
        for same, fingerprint in zip(in_doubt, exact, strict=True):
            found |= dict.fromkeys(same, fingerprint)
        return found

    def _look_at(self, position: int, only_sizes: Collection[frozenset[int]] | None = None) -> None:
        try:
            with self._open(position) as image:
                if only_sizes is not None and frozenset(image.size) not in only_sizes:
                    return
                shown = show(image, self.rendering)
                if only_sizes is None:
                    self._cache.put(position, shown.pixels(self.rendering))
                self.seen[position] = _seen(shown)
        except InputError as error:
            if only_sizes is None:
                self.faults[position] = str(error)

    def _pixels(self, position: int) -> np.ndarray:
        if (pixels := self._cache.get(position)) is None:
            name = self.names[position]
            pixels = decode(self._tree.file(name), self._tree.describe(name), *self.rendering)
            self._cache.put(position, pixels)
        return pixels

    def _open(self, position: int) -> AbstractContextManager[OpenImage]:
        name = self.names[position]
        return open_image(self._tree.file(name), self._tree.describe(name), self.rendering.rule)

    def _in_full(self, position: int) -> bytes:
        with self._open(position) as image:
            return _seen(show(image, self.rendering, may_draft=False)).fingerprint

    def _encoding(self, position: int) -> bytes:
        """A JPEG's digest without its metadata, which opening it has just read past."""
        with self._open(position) as image:
            assert image.fp is not None
            tables = repr(getattr(image, "quantization", None)).encode()
            return hashlib.sha256(tables + image.fp.read()).digest()

    def _drafts_like_whole_images(self) -> set[int]:
        """The JPEGs of which a file in another format may be a copy."""
        thumbnails = defaultdict(list)
        for seen in self.seen.values():
            if seen.thumbnail and not seen.is_draft:
                thumbnails[seen.size].append(list(seen.thumbnail))
        whole = {size: np.array(rows, np.int16) for size, rows in thumbnails.items()}
        found = set()
        for position, seen in self.seen.items():
            if seen.thumbnail and seen.is_draft and seen.size in whole:
                gaps = np.abs(whole[seen.size] - np.frombuffer(seen.thumbnail, np.uint8))
                if gaps.max(axis=1).min() <= _THUMBNAIL_TOLERANCE:
                    found.add(position)
        return found


def _seen(shown: Shown) -> Seen:
    image = in_fewest_channels(shown.image)
    content = hashlib.sha256(repr((shown.size, image.size)).encode())
    content.update(image.tobytes())
    thumbnail = None
    if is_large(shown.size):
        thumbnail = in_mode(image, "L").resize(_THUMBNAIL, Image.Resampling.BOX).tobytes()
    return Seen(
        size=shown.size,
        fingerprint=content.digest(),
        is_draft=image.size != shown.size,
        thumbnail=thumbnail,
        has_colour=image.mode == "RGB",
        needed_depth=shown.needed_depth,
    )


def _grouped(pairs: Iterable[tuple[bytes, int]]) -> list[list[int]]:
    groups = defaultdict(list)
    for key, position in pairs:
        groups[key].append(position)
    return list(groups.values())
