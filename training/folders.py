"""An output folder has one writer, and never holds two pieces of work."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from gbn_core.errors import InputError

_LOCK = ".lock"


def contents(folder: Path) -> list[Path]:
    """Without the lock, and the drafts that a killed writer left."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    paths = folder.iterdir() if folder.exists() else ()
    return [path for path in paths if not path.name.startswith((_LOCK, ".partial-"))]


def listing(folder: Path) -> str:
    return f"Files are in {folder}: {', '.join(sorted(path.name for path in contents(folder)))}"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder, and takes it away again if the block leaves it empty."""
    contents(folder)
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK, timeout=0)
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(
            f"Another process is writing to {folder}. Wait for it, or choose another --out."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from error
    try:
        yield
    finally:
        if is_new and not contents(folder):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def remove_drafts(folder: Path) -> None:
    for draft in list(folder.rglob(".partial-*")):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)
