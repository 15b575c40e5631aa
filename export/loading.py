"""Opens a command's MODEL argument. Only the form that is opened imports its framework."""

import argparse
import errno
import importlib
import sys
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from export.commands import UsageError
from export.runner import Kind, LoadedModel, brief

__all__ = [
    "LoadedModel",
    "add_import_argument",
    "add_model_arguments",
    "import_modules",
    "is_pretrained",
    "load_model",
    "locate_model",
]

PRETRAINED = "pretrained:"
_FORMS = "a run folder, a .keras file, a SavedModel folder, an .onnx file or pretrained:mnist"
_READERS: dict[Kind, str] = {
    "keras": "export.keras_file",
    "saved_model": "export.saved_model",
    "onnx": "export.onnx_reader",
}


def load_model(path: str | PathLike[str]) -> LoadedModel:
    """Opens a run folder, a `.keras` file, a SavedModel, an `.onnx` file or `pretrained:NAME`."""
    return open_as(*locate_model(path))


def is_pretrained(path: str | PathLike[str]) -> bool:
    return str(path).startswith(PRETRAINED) and not Path(path).exists()


def locate_model(path: str | PathLike[str]) -> tuple[Kind, Path]:
    """The form of a model and where it lies, without opening it."""
    if is_pretrained(path):
        from gbn_keras.models.packaged import model_file

        return "keras", model_file(str(path).removeprefix(PRETRAINED))
    path = Path(path)
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give {_FORMS}.")
    if (path / "model.keras").is_file():
        return "keras", path / "model.keras"
    if (path / "saved_model.pb").is_file():
        return "saved_model", path
    if path.is_file() and path.suffix == ".keras":
        return "keras", path
    if path.is_file() and path.suffix.lower() == ".onnx":
        return "onnx", path
    if (path / "config.toml").is_file():
        if any(path.glob("*/config.toml")):
            raise UsageError(f"{path} holds a sweep. Give the folder of one of its runs.")
        raise UsageError(f"The run in {path} has no model.keras yet. Finish it with --resume.")
    raise UsageError(f"{path} is not a model. Give {_FORMS}.")


def open_as(kind: Kind, path: Path) -> LoadedModel:
    reader = importlib.import_module(_READERS[kind])
    try:
        return reader.read(path)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # Each framework has its own many ways to fail on a bad file.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(
                f"No room to unpack {path}: {error.strerror}. Free some disk space."
            ) from error
        raise UsageError(
            f"Cannot open {path}, which is damaged or from another version ({brief(error)}). "
            "Copy, save or export it again."
        ) from error


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL as `arguments.model`, and `--import`."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=Path,
        help=f"{_FORMS}; a SavedModel is a program, so open only ones that you trust",
    )
    add_import_argument(parser)


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--import` as the list `arguments.imports`."""
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="first import this module, which registers your own layers; may be repeated",
    )


def import_modules(names: Iterable[str]) -> None:
    """Imports the user's modules, looking in the current folder first as `python -m` does."""
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    try:
        for name in names:
            _import(name)
    finally:
        # Left there, a user's own `training.py` or `export.py` would shadow these packages.
        sys.path.remove(folder)


def _import(name: str) -> None:
    if name.endswith(".py") or "/" in name:
        raise UsageError(
            f"--import takes a module's name, such as my_layers for ./my_layers.py; got {name}."
        )
    try:
        importlib.import_module(name)
    except Exception as error:
        raise UsageError(
            f"Cannot import {name} ({type(error).__name__}: {brief(error)}). Check that "
            f'`python -c "import {name}"` works in this folder.'
        ) from error
