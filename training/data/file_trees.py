"""Folders and zip archives behind one interface. Nothing is ever extracted."""

import io
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from gbn_core.errors import InputError
from training.data.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVED_FILE_BYTES, check_bytes


class FileTree(Protocol):
    names: list[str]
    """Relative paths, with `/`, of all files but hidden ones."""

    def file(self, name: str) -> Path | io.BytesIO: ...

    def read(self, name: str) -> bytes: ...

    def describe(self, name: str) -> str:
        """Says where the file is, for messages."""


def open_tree(path: Path) -> FileTree | None:
    if path.is_dir():
        return _Folder(path)
    if path.is_file() and path.suffix.lower() == ".zip":
        return _Archive(path)
    return None


def open_zip(path: Path) -> zipfile.ZipFile:
    """Opens an archive whose members can all be read in bounded memory."""
    with naming_damage(str(path)):
        archive = zipfile.ZipFile(path)
    for member in archive.infolist():
        # For other methods `zipfile` inflates a whole block, however large, to read one byte.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(
                f"{member.filename} in {path} is compressed by a method other than deflate. "
                "Unpack the archive, or pack it again with the default method."
            )
    return archive


@contextmanager
def naming_damage(name: str) -> Iterator[None]:
    """Reports a failure to read an archive under `name`."""
    try:
        yield
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{name} is damaged or unreadable ({error}). Download or write the archive again."
        ) from error


class _Folder:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        try:
            self.names = list(_walk(self._root, "", frozenset()))
        except OSError as error:
            raise InputError(
                f"Cannot list {error.filename}: {error.strerror}. Make it readable or remove it."
            ) from error

    def file(self, name: str) -> Path:
        return self._root / name

    def read(self, name: str) -> bytes:
        return self.file(name).read_bytes()

    def describe(self, name: str) -> str:
        return f"{self._root}/{name}"


class _Archive:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._zip = open_zip(path)
        self._lock = threading.Lock()
        remedy = "Unpack it and pass the folder."
        unpacked = sum(member.file_size for member in self._zip.infolist())
        check_bytes(str(path), unpacked, MAX_ARCHIVE_BYTES, remedy)
        self.names = [
            name
            for name in dict.fromkeys(self._zip.namelist())
            if not name.endswith("/") and not any(map(_is_hidden, name.split("/")))
        ]

    def file(self, name: str) -> io.BytesIO:
        return io.BytesIO(self.read(name))

    def read(self, name: str) -> bytes:
        size = self._zip.getinfo(name).file_size
        remedy = "Remove it, or unpack the archive and pass the folder."
        check_bytes(self.describe(name), size, MAX_ARCHIVED_FILE_BYTES, remedy)
        with naming_damage(self.describe(name)), self._lock, self._zip.open(name) as member:
            return member.read(size)

    def describe(self, name: str) -> str:
        return f"{name} in {self._path}"


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    """Follows links, as data sets are often assembled from them, but not in circles."""
    real = folder.resolve()
    if real in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(Path(entry), f"{prefix}{entry.name}/", ancestors | {real})
            elif entry.is_file() or entry.is_symlink():
                yield prefix + entry.name


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
