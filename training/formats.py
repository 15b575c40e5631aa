"""Stored files: their format versions, and replacing them atomically."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gbn_core.errors import InputError


def require_known_format(source: object, version: object, newest: int) -> None:
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{source} has format {version}, and this release reads up to format {newest}. "
            "Upgrade gbn-keras."
        )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes `path` whole or not at all. The folder's lock keeps other writers away."""
    draft = path.with_name(f".partial-{path.name}")
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(
            f"Cannot write {path}: {error.strerror}. Earlier files are intact. Make room or mend "
            "the disk, then repeat the command with --resume."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as stream:
        # A file's name need not be valid Unicode.
        stream.write(text.encode(errors="backslashreplace"))


def as_cell(text: str) -> str:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
