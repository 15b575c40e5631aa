"""Opens a stored model. Only its own framework is imported."""

import importlib.util
import re
import zipfile
from pathlib import Path

import keras

from gbn_core.errors import InputError
from gbn_core.locating import Kind, naming_damage, untrusted
from gbn_core.metadata import FILE_NAME, Metadata
from gbn_keras.calling import keras_2
from gbn_keras.calling.source import TensorSource

_MAX_METADATA_BYTES = 2**26
_EXTRAS = {"torch": ["torch"], "hub": ["torch", "transformers"]}


def open_as(
    kind: Kind, path: Path, trust: bool = False
) -> tuple[keras.Model | TensorSource, Metadata]:
    """A Keras model, or the source of any other; and what was stored with it.

    Args:
        trust: Whether it may touch other files or run code.
    """
    with naming_damage(path):
        if kind == "keras":
            metadata = _keras_metadata(path)
            return _keras_model(path, trust), metadata
        if kind == "onnx":
            from gbn_keras.calling.onnx_model import OnnxSource

            return (onnx := OnnxSource(path)), onnx.metadata
        if kind == "tflite":
            from gbn_keras.calling.tflite import TfliteSource

            return (lite := TfliteSource(path, trust)), lite.metadata
        if kind == "saved_model":
            from gbn_keras.calling.saved_model import SavedModelSource

            return (saved := SavedModelSource(path, trust)), saved.metadata
        if not all(map(importlib.util.find_spec, _EXTRAS[kind])):
            needed = " and ".join(_EXTRAS[kind])
            raise InputError(f'{path} needs {needed}: in a clone, pip install ".[{kind}]".')
        if kind == "hub":
            from gbn_keras.calling.hub import HubSource

            return (hub := HubSource(path, trust)), hub.metadata
        from gbn_keras.calling import torch_archive

        return torch_archive.read(path, trust), Metadata()


def _keras_metadata(path: Path) -> Metadata:
    if path.suffix.lower() != ".keras":
        return Metadata()
    with zipfile.ZipFile(path) as archive:
        if FILE_NAME not in archive.namelist():
            return Metadata()
        with archive.open(FILE_NAME) as member:
            return Metadata.from_json(member.read(_MAX_METADATA_BYTES), path)


def _keras_model(path: Path, trust: bool) -> keras.Model:
    try:
        with keras_2.upgraded(path) as readable:
            return keras.saving.load_model(readable, compile=False, safe_mode=not trust)
    except InputError:
        raise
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
            reason = "holds Python code, such as a Lambda layer, or a layer that opens other files"
            raise untrusted(path, reason) from error
        if "No model config found" in str(error):
            raise InputError(
                f"{path} holds weights and no model. Build the model, load them into it, and call "
                'model.save("model.keras").'
            ) from error
        raise
