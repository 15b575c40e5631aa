"""Finds the image that a CSV means, though it may leave out the folder or the extension."""

import posixpath
from collections.abc import Iterable

from training.data.classes import folded
from training.data.decoding import IMAGE_SUFFIXES


def as_path(cell: str) -> str:
    return posixpath.normpath(cell.replace("\\", "/"))


def has_image_suffix(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


class ImageIndex:
    def __init__(self, images: Iterable[str]) -> None:
        self._by_path: dict[str, list[str]] = {}
        self._by_ending: dict[str, list[str]] = {}
        for name in sorted(images):
            for path in (key := folded(name)), posixpath.splitext(key)[0]:
                self._by_path.setdefault(path, []).append(name)
                for ending in _endings(path):
                    self._by_ending.setdefault(ending, []).append(name)

    def find(self, cell: str, folder: str) -> list[str]:
        """The images that `cell` can mean in a CSV that lies in `folder`."""
        path, folder = folded(as_path(cell)), folded(folder)
        found = self._by_path.get(as_path(posixpath.join(folder, path)))
        if found := found or self._by_ending.get(path):
            return found
        # A path from the machine on which the CSV was written.
        for ending in _endings(path):
            if found := self._by_path.get(posixpath.join(folder, ending)):
                return found
        return []


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
