"""Writes a file or folder whole or not at all, and never over another."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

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
def staged(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` if the block succeeds."""
    require_free(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        try:
            yield draft
        except OSError as error:
            raise OSError(
                f"Cannot write {path}: {error.strerror or error}. Nothing else was changed. Make "
                "room or mend the disk, and try again."
            ) from error
        # Otherwise a power cut could keep the new name and lose the contents.
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        require_free(path)
        draft.rename(path)
