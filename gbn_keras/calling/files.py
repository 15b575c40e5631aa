"""Opens a stored model. Only its own framework is imported."""

import importlib.util
import re
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import keras

from gbn_core.errors import InputError
from gbn_core.locating import Kind, locate_model, naming_damage
from gbn_core.metadata import FILE_NAME, Metadata
from gbn_keras.calling.source import TensorSource

_MAX_METADATA_BYTES = 2**26


def open_model(path: str | PathLike[str]) -> tuple[Any, Metadata]:
    """A Keras model, or the source of any other; and what was stored with it."""
    return open_as(*locate_model(path))


def open_as(kind: Kind, path: Path) -> tuple[keras.Model | TensorSource, Metadata]:
    with naming_damage(path):
        if kind == "keras":
            metadata = _keras_metadata(path)
            return _keras_model(path), metadata
        if kind == "onnx":
            from gbn_keras.calling.onnx_model import OnnxSource

            return (onnx := OnnxSource(path)), onnx.metadata
        if kind == "saved_model":
            from gbn_keras.calling.saved_model import SavedModelSource

            return (saved := SavedModelSource(path)), saved.metadata
        if not importlib.util.find_spec("torch"):
            raise InputError(f'{path} needs PyTorch: in a clone, pip install ".[torch]".')
        from gbn_keras.calling import torch_archive

        return torch_archive.read(path), Metadata()


def _keras_metadata(path: Path) -> Metadata:
    if path.suffix.lower() != ".keras":
        return Metadata()
    with zipfile.ZipFile(path) as archive:
        if FILE_NAME not in archive.namelist():
            return Metadata()
        with archive.open(FILE_NAME) as member:
            return Metadata.from_json(member.read(_MAX_METADATA_BYTES), path)


def _keras_model(path: Path) -> keras.Model:
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (TypeError, ValueError) as error:
        # Keras tells these cases apart only in its messages.
        pattern = r"(?:Could not locate (?:class|function)|Unknown \w+:) '([^']+)'"
        if unknown := re.search(pattern, str(error)):
            raise InputError(
                f"{path} uses {unknown[1]}, which Keras does not know. Register it with "
                "@keras.saving.register_keras_serializable(), and pass `--import MODULE` with "
                "the module that defines it."
            ) from error
        if "safe_mode" in str(error):
            raise InputError(
                f"{path} holds Python code, such as a Lambda layer, which is never run from a "
                "file. Save it with a registered layer in its place, and pass `--import MODULE`."
            ) from error
        if "No model config found" in str(error):
            raise InputError(
                f"{path} holds weights and no model. Build the model, load them into it, and call "
                'model.save("model.keras").'
            ) from error
        raise
