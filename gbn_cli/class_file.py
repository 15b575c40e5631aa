"""Reads the file that `--classes` names."""

import codecs
import json
from pathlib import Path

from gbn_core.errors import InputError

_MOST_BYTES = 2**24
_FORM = "Write one class on each line, in the order of the model's outputs."


def read_classes(path: Path) -> tuple[str, ...]:
    try:
        with path.open("rb") as stream:
            content = stream.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot open --classes {path}: {error.strerror}. {_FORM}") from error
    if len(content) > _MOST_BYTES:
        raise InputError(f"--classes {path} is past the limit of 16 MiB. {_FORM}")
    # Windows PowerShell redirects into UTF-16.
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"--classes {path} is not UTF-8 text. Save it again as that.") from error
    is_json = path.suffix.lower() == ".json"
    names = [
        name.strip() for name in (_listed(path, text) if is_json else text.rstrip().splitlines())
    ]
    if "" in names:
        raise InputError(f"Line {names.index('') + 1} of --classes {path} is empty. {_FORM}")
    if len(names) < 2:
        raise InputError(f"--classes {path} names fewer than two classes. {_FORM}")
    return tuple(names)


def _listed(path: Path, text: str) -> list[str]:
    """A list, or a mapping from each output's number, as in a hub's config or Keras's index."""
    try:
        names = json.loads(text)
        if isinstance(names, dict):
            by_number = names.get("id2label", names)
            names = [by_number[str(number)] for number in range(len(by_number))]
        return [" ".join(name) if isinstance(name, list) else str(name) for name in names]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"--classes {path} holds no list of names, nor one for each number from 0. {_FORM}"
        ) from error
