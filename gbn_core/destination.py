"""Writes a file or folder whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gbn_core.errors import InputError


def require_free(path: Path) -> None:
    """Raises unless `path` could be created."""
    if os.path.lexists(path):
        raise InputError(f"{path} already exists. Choose another path, or remove it first.")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot create {path}, because {folder} is not a folder that you may write to. "
            "Choose another path."
        )


@contextlib.contextmanager
def staged(path: Path, may_replace: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` if the block succeeds."""
    if not may_replace:
        require_free(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            # Otherwise a power cut could keep the new name and lose the contents.
            for file in filter(Path.is_file, Path(folder).rglob("*")):
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            if not may_replace:
                require_free(path)
            draft.replace(path)
    except OSError as error:
        raise OSError(
            f"Cannot write {path}: {error.strerror or error}. Nothing else was changed. Make room "
            "or mend the disk, and try again; gbn-train goes on with --resume."
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """For a file in a folder whose lock keeps other writers away."""
    with staged(path, may_replace=True) as draft, draft.open("wb") as stream:
        yield stream


def write_text(path: Path, text: str) -> None:
    with replacing(path) as stream:
        # A file's name need not be valid Unicode.
        stream.write(text.encode(errors="backslashreplace"))
