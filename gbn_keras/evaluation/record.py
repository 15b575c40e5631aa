"""What is known of each image. Reports, warnings, curves and comparisons all follow from it."""

import contextlib
import fcntl
import json
import os
import sqlite3
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gbn_core.destination import staged
from gbn_core.errors import InputError
from gbn_core.migrations import require_known_format
from gbn_keras.evaluation.packing import unpacked

# Format 2 adds examples in whole steps. All that format 1 holds is still valid.
FORMAT = 2
HEADER, DATABASE = "record.json", "record.sqlite"

# A `space` is a norm, with any rule that changes what counts in it: "l2", or "l2 8-bit".
_TABLES = """
CREATE TABLE IF NOT EXISTS images (row INTEGER PRIMARY KEY, digest TEXT);
CREATE TABLE IF NOT EXISTS predictions (rule, row, class, PRIMARY KEY (rule, row));
CREATE TABLE IF NOT EXISTS attempts (
    space, radius, settings, row, attack, broke, margin, passes, without_start,
    PRIMARY KEY (space, radius, settings, row)
);
CREATE TABLE IF NOT EXISTS examples (
    space, row, attack, distance, class, point BLOB, PRIMARY KEY (space, row)
);
CREATE TABLE IF NOT EXISTS facts (name PRIMARY KEY, json);
"""


class Attempt(NamedTuple):
    """One attack on one image."""

    row: int
    attack: str
    broke: bool
    margin: float  # the best wrong class's lead at the attack's best point
    passes: float
    without_start: int  # of a batch's images, noted on its first


class Example(NamedTuple):
    """A verified adversarial example."""

    row: int
    attack: str
    distance: float
    predicted: int
    packed: bytes


class Smallest(NamedTuple):
    """Each image's smallest example."""

    distances: np.ndarray  # inf where there is none
    attacks: np.ndarray
    predicted: np.ndarray


class Record:
    """A SQLite database, temporary without a folder. Each `add` is kept whole or not at all.

    Args:
        is_folder_locked: Whether the caller keeps other writers away, so that a file system
            without POSIX locks will do.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, is_folder_locked: bool = False
    ) -> None:
        self.folder, self._lock = None if folder is None else Path(folder), threading.RLock()
        self.name = "The record" if folder is None else f"The record in {folder}"
        self.header = self._read_header()
        address = "" if self.folder is None else _address(self.folder, is_folder_locked)
        with self._naming_failures(), contextlib.ExitStack() as on_failure:
            self._database = sqlite3.connect(address, timeout=0, check_same_thread=False, uri=True)
            on_failure.callback(self.close)
            self._database.executescript(
                f"PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; {_TABLES} COMMIT;"
            )
            # Images are entered only after the header is written.
            if self.header is None and self.image_digests():
                raise InputError(f"{self.name} has lost its {HEADER}. Choose another folder.")
            on_failure.pop_all()

    def close(self) -> None:
        self._database.close()

    def _read_header(self) -> dict[str, Any] | None:
        if self.folder is None or not (self.folder / HEADER).is_file():
            return None
        try:
            header = json.loads((self.folder / HEADER).read_bytes())
            version = int(header["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.name} has a damaged {HEADER}. Choose another folder."
            ) from error
        require_known_format(self.name, version, FORMAT)
        return header

    def begin(self, model: dict[str, Any]) -> None:
        """Says which model the record is of, and that it is written in today's format."""
        before, self.header = self.header, {"format": FORMAT, "model": model}
        if self.folder is not None and self.header != before:
            with staged(self.folder / HEADER, may_replace=True) as draft:
                draft.write_text(json.dumps(self.header))

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            kind = getattr(error, "sqlite_errorname", "")
            if kind.startswith("SQLITE_BUSY"):
                raise InputError(
                    f"{self.name} is in use. Wait, or choose another folder."
                ) from error
            if kind.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise InputError(
                    f"{self.name} is damaged. Remove {DATABASE} to start again."
                ) from error
            raise OSError(
                f"{self.name} cannot be written: {error}. What it holds is intact."
            ) from error

    def _select(self, query: str, *values: Any) -> list[Any]:
        with self._naming_failures():
            return self._database.execute(query, values).fetchall()

    def _write(self, *statements: tuple[str, Iterable[tuple[Any, ...]]]) -> None:
        with self._naming_failures(), self._database:
            for statement, rows in statements:
                self._database.executemany(statement, rows)

    def image_digests(self) -> list[str]:
        return [digest for [digest] in self._select("SELECT digest FROM images ORDER BY row")]

    def add_images(self, digests: list[str]) -> None:
        self._write(("INSERT OR IGNORE INTO images VALUES (?, ?)", enumerate(digests)))

    def predictions(self, rule: str) -> dict[int, int]:
        """The classes of the clean images."""
        return dict(self._select("SELECT row, class FROM predictions WHERE rule = ?", rule))

    def add_predictions(self, rule: str, rows: np.ndarray, classes: np.ndarray) -> None:
        values = ((rule, *pair) for pair in zip(rows.tolist(), classes.tolist(), strict=True))
        self._write(("INSERT OR IGNORE INTO predictions VALUES (?, ?, ?)", values))

    def attempts(self, space: str, radius: float, settings: str) -> dict[int, Attempt]:
        query = (
            "SELECT row, attack, broke, margin, passes, without_start FROM attempts "
            "WHERE space = ? AND radius = ? AND settings = ?"
        )
        return {each[0]: Attempt(*each) for each in self._select(query, space, radius, settings)}

    def add(
        self,
        space: str,
        examples: Iterable[Example],
        radius: float = 0.0,
        settings: str = "",
        attempts: Iterable[Attempt] = (),
    ) -> None:
        """An example replaces an image's earlier one only if it is smaller."""
        keep_smaller = (
            "INSERT INTO examples VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (space, row) DO UPDATE "
            "SET attack = excluded.attack, distance = excluded.distance, class = excluded.class, "
            "point = excluded.point WHERE excluded.distance < distance"
        )
        self._write(
            (keep_smaller, ((space, *each) for each in examples)),
            (
                "INSERT OR REPLACE INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                ((space, radius, settings, *each) for each in attempts),
            ),
        )

    def smallest(self, space: str, count: int) -> Smallest:
        found = Smallest(
            np.full(count, np.inf), np.full(count, "", object), np.full(count, -1, "int32")
        )
        query = "SELECT row, distance, attack, class FROM examples WHERE space = ? AND row < ?"
        for row, *values in self._select(query, space, count):
            found.distances[row], found.attacks[row], found.predicted[row] = values
        return found

    def point(self, space: str, row: int, image: np.ndarray) -> np.ndarray:
        """The example of `image`, which is flattened."""
        query = "SELECT point FROM examples WHERE space = ? AND row = ?"
        [[packed]] = self._select(query, space, int(row))
        try:
            return unpacked(packed, image)
        except zlib.error as error:
            raise InputError(
                f"{self.name} is damaged. Remove {DATABASE} to start again."
            ) from error

    def first_examples(self, count: int, images: int) -> list[tuple[str, int, int]]:
        """The space, row and class of those that were stored first, among the first images."""
        query = "SELECT space, row, class FROM examples WHERE row < ? ORDER BY rowid LIMIT ?"
        return self._select(query, images, count)

    def spending(self, space: str, count: int) -> tuple[list[list[str]], np.ndarray]:
        """For each image, the attacks that were tried on it, and their passes in all."""
        tried: list[list[str]] = [[] for _ in range(count)]
        passes = np.zeros(count)
        query = (
            "SELECT row, attack, passes FROM attempts WHERE space = ? AND row < ? ORDER BY rowid"
        )
        for row, attack, cost in self._select(query, space, count):
            if attack not in tried[row]:
                tried[row].append(attack)
            passes[row] += cost
        return tried, passes

    def fact(self, name: str, work_out: Callable[[], Any]) -> Any:
        """The stored result of `work_out()`, which JSON must hold."""
        if not (stored := self._select("SELECT json FROM facts WHERE name = ?", name)):
            stored = [[json.dumps(work_out())]]
            self._write(("INSERT INTO facts VALUES (?, ?)", [(name, stored[0][0])]))
        return json.loads(stored[0][0])

    def as_bytes(self) -> bytes:
        """For another machine, which works on a copy."""
        return json.dumps(self.header).encode() + b"\n" + self._database.serialize()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Record":
        record, (header, _, database) = cls(), content.partition(b"\n")
        record.header = json.loads(header)
        record._database.deserialize(database)
        return record


def _address(folder: Path, is_folder_locked: bool) -> str:
    """Makes the folder and tries a lock there, since SQLite would call a lack of locks "busy"."""
    address = (folder / DATABASE).absolute().as_uri()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        trial = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot keep a record in {folder}: {error.strerror}.") from error
    try:
        with trial:
            fcntl.lockf(trial, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if is_folder_locked:
            return f"{address}?nolock=1"
        raise InputError(
            f"Cannot keep a record in {folder}, because its file system has no POSIX locks "
            f"({error.strerror}). Choose a folder on a local disk, or turn the mount's locks on."
        ) from error
    return address
