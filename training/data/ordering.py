"""Order and test split by a hash of each example's name, which no file system can change."""

import hashlib
import unicodedata
from collections.abc import Iterable

import numpy as np

_TEST_SHARE = 0.2


def name_hashes(names: Iterable[str]) -> np.ndarray:
    """Returns a number in [0, 1] for each name: the start of its SHA-256, as a fraction."""
    return np.fromiter(map(_name_hash, names), np.float64)


def choose_test(hashes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Marks about a fifth of the examples. Adding others does not move one to the other side.

    The exception is a class so small that it would miss one side. It is given an example on
    each, or on the training side alone if it has just one.
    """
    is_test = hashes < _TEST_SHARE
    by_class = np.lexsort((hashes, labels))
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        is_test[members[0]] = True
        is_test[members[-1]] = False
    return is_test


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _name_hash(name: str) -> float:
    content = hashlib.sha256(composed(name).encode(errors="surrogateescape"))
    return int.from_bytes(content.digest()[:8]) / 2**64
