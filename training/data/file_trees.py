"""Folders and zip archives behind one interface. Nothing is ever extracted."""

import io
import os
import re
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from gbn_core.errors import InputError
from training.data.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVED_FILE_BYTES, check_bytes

_UTF8_FLAG = 0x800
_SYSTEM_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")


class FileTree(Protocol):
    names: list[str]
    """Relative paths, with `/`, of all files but hidden ones. All are valid Unicode."""

    def file(self, name: str) -> Path | io.BytesIO: ...

    def read(self, name: str) -> bytes: ...

    def describe(self, name: str) -> str:
        """Says where the file is, for messages."""


def open_tree(path: Path, *, raw_names: bool = False) -> FileTree | None:
    """With `raw_names`, names are left as `os` and `zipfile` give them, valid or not."""
    if path.is_dir():
        return _Folder(path, raw_names)
    if path.is_file() and path.suffix.lower() == ".zip":
        return _Archive(path, raw_names)
    return None


def open_folder(path: Path, outside: Iterable[str]) -> FileTree:
    """A folder, with the files at the `outside` paths, which are absolute or start from it."""
    return _Folder(path, raw_names=False, outside=outside)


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
    def __init__(self, root: Path, raw_names: bool, outside: Iterable[str] = ()) -> None:
        self._root = root.absolute()
        try:
            stored = [*_walk(self._root, "", frozenset()), *outside]
        except OSError as error:
            raise InputError(
                f"Cannot list {error.filename}: {error.strerror}. Make it readable or remove it."
            ) from error
        self._stored = {name if raw_names else valid_name(name): name for name in stored}
        self.names = list(self._stored)

    def file(self, name: str) -> Path:
        return self._root / self._stored[name]

    def read(self, name: str) -> bytes:
        try:
            return self.file(name).read_bytes()
        except OSError as error:
            raise InputError(
                f"Cannot open {self.describe(name)}: {error.strerror}. Restore or remove it."
            ) from error

    def describe(self, name: str) -> str:
        return valid_name(str(self._root / name))


class _Archive:
    def __init__(self, path: Path, raw_names: bool) -> None:
        self._path = path
        self._zip = open_zip(path)
        self._lock = threading.Lock()
        remedy = "Unpack it and pass the folder."
        unpacked = sum(member.file_size for member in self._zip.infolist())
        check_bytes(str(path), unpacked, MAX_ARCHIVE_BYTES, remedy)
        self._members = {
            member.filename if raw_names else _member_name(member): member
            for member in self._zip.infolist()
        }
        self.names = [
            name
            for name in self._members
            if not name.endswith("/") and not any(map(_is_hidden, name.split("/")))
        ]

    def file(self, name: str) -> io.BytesIO:
        return io.BytesIO(self.read(name))

    def read(self, name: str) -> bytes:
        member = self._members[name]
        remedy = "Remove it, or unpack the archive and pass the folder."
        check_bytes(self.describe(name), member.file_size, MAX_ARCHIVED_FILE_BYTES, remedy)
        with naming_damage(self.describe(name)), self._lock, self._zip.open(member) as file:
            return file.read(member.file_size)

    def describe(self, name: str) -> str:
        return f"{name} in {self._path}"


def valid_name(name: str) -> str:
    r"""Spells a byte that is not UTF-8 as `\xe9`, which any file format can store."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        # macOS and Info-ZIP write UTF-8 and do not say so, and `zipfile` then assumes CP437.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    # Windows PowerShell writes backslashes, and some tools start each name with `./` or `/`.
    return re.sub(r"^(\.?/)+", "", name.replace("\\", "/"))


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
    return name.startswith(".") or name in _SYSTEM_LITTER
