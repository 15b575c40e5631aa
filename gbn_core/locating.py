"""Tells the form of a stored model from its path, without opening it."""

import contextlib
import errno
import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Literal

from gbn_core.errors import InputError, brief, require_choice
from gbn_core.migrations import require_still_packaged

Kind = Literal["keras", "saved_model", "onnx", "torch", "tflite", "hub"]

PRETRAINED, HUB = "pretrained:", "hf:"
FORMS = (
    "a run folder, a .keras, .h5, .onnx, .tflite or .pt2 file, a SavedModel or Hugging Face "
    "folder, hf:OWNER/NAME or pretrained:mnist"
)
TO_PT2 = 'torch.export.save(torch.export.export(model.eval(), (example_batch,)), "model.pt2")'
_PACKAGED = Path(__file__).parent.parent / "gbn_keras" / "models" / "packaged"
_KINDS: dict[str, Kind] = {
    ".keras": "keras", ".h5": "keras", ".hdf5": "keras", ".onnx": "onnx", ".pt2": "torch",
    ".tflite": "tflite",
}  # fmt: skip
_PICKLES = (".pth", ".pt", ".ckpt", ".pkl", ".bin", ".tar")


def is_pretrained(path: str | PathLike[str]) -> bool:
    return str(path).startswith(PRETRAINED) and not Path(path).exists()


def is_on_hub(path: str | PathLike[str]) -> bool:
    return str(path).startswith(HUB) and not Path(path).exists()


def pretrained_file(name: str) -> Path:
    require_still_packaged(name)
    names = sorted(path.stem for path in _PACKAGED.glob("*.keras"))
    require_choice("A pretrained model's name", name, names)
    return _PACKAGED / f"{name}.keras"


def locate_model(path: str | PathLike[str]) -> tuple[Kind, Path]:
    """The form of a model and where it lies. For a run folder, that is its `model.keras`."""
    if is_pretrained(path):
        return "keras", pretrained_file(str(path).removeprefix(PRETRAINED))
    if is_on_hub(path):
        if not re.fullmatch(rf"{HUB}\w[\w.-]*/\w[\w.-]*", str(path)):
            raise InputError(f"{path} is not of the form hf:OWNER/NAME, as hf:microsoft/resnet-50.")
        return "hub", Path(path)
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give {FORMS}.")
    if (path / "model.keras").is_file():
        return "keras", path / "model.keras"
    if (path / "saved_model.pb").is_file():
        return "saved_model", path
    if path.is_file() and path.suffix.lower() in _KINDS:
        return _KINDS[path.suffix.lower()], path
    if path.is_file() and path.suffix.lower() in _PICKLES:
        raise InputError(
            f"{path} is a pickle, which can run code and is never opened. Load the model in your "
            f"own Python, and give it to gbn.wrap or convert it: {TO_PT2}"
        )
    if (path / "config.toml").is_file():
        if any(path.glob("*/config.toml")):
            raise InputError(f"{path} holds a sweep. Give the folder of one of its runs.")
        raise InputError(f"The run in {path} has no model.keras yet. Finish it with --resume.")
    if (path / "config.json").is_file():
        return "hub", path
    raise InputError(f"{path} is not a model. Give {FORMS}.")


def untrusted(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} {reason}. If you trust its author, add --trust (trust=True in gbn.wrap)."
    )


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Reports any failure to open the model in one message."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each framework has its own many ways to fail on a bad file.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(
                f"No room to unpack {path}: {error.strerror}. Free some disk space."
            ) from error
        raise InputError(
            f"Cannot open {path}, which is damaged or from another version ({brief(error)}). "
            "Copy, save or export it again."
        ) from error
