"""Writes and reads `.keras` files, with the metadata as one more member of the archive."""

import re
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import keras

from export.classifiers import describe, image_shape
from export.commands import UsageError
from export.destination import staged
from export.metadata import FILE_NAME, Metadata
from export.runner import LoadedModel, in_batches
from gbn_keras import backend, routing
from gbn_keras.layers.inspection import computing_in

_MAX_METADATA_BYTES = 2**26


def save_keras(classifier: Any, path: str | PathLike[str], metadata: Metadata) -> Path:
    """Saves the classifier to a new file that `keras.saving.load_model` opens too.

    The image shape and the gating are read from the classifier.
    """
    path = Path(path)
    if path.suffix != ".keras":
        raise UsageError(f"Keras opens only files that end in .keras; got {path}.")
    classifier, metadata = describe(classifier, metadata)
    with staged(path) as draft:
        classifier.save(draft)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.writestr(FILE_NAME, metadata.to_json())
    return path


def read(path: Path) -> LoadedModel:
    stored = _read_metadata(path)
    classifier, metadata = describe(_load(path), stored)

    def forward(images: backend.Tensor) -> backend.Tensor:
        with computing_in(classifier, "float32"), routing():
            outputs = keras.tree.flatten(classifier(images, training=False))
        if len(outputs) != 1:
            raise UsageError(f"{path} has {len(outputs)} outputs. Save a model that has one.")
        return outputs[0]

    shape = image_shape(classifier)
    predict = in_batches(backend.compile_function(forward, classifier.variables), shape, None)
    return LoadedModel("keras", path, metadata, shape, predict, classifier)


def _read_metadata(path: Path) -> Metadata:
    with zipfile.ZipFile(path) as archive:
        if FILE_NAME not in archive.namelist():
            return Metadata()
        with archive.open(FILE_NAME) as member:
            return Metadata.from_json(member.read(_MAX_METADATA_BYTES), path)


def _load(path: Path) -> keras.Model:
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (TypeError, ValueError) as error:
        # Keras tells these cases apart only in its messages.
        if unknown := re.search(r"Could not locate (?:class|function) '([^']+)'", str(error)):
            raise UsageError(
                f"{path} uses {unknown[1]}, which Keras does not know. Register it with "
                "@keras.saving.register_keras_serializable(), and pass `--import MODULE` with "
                "the module that defines it."
            ) from error
        if "safe_mode" in str(error):
            raise UsageError(
                f"{path} holds Python code, such as a Lambda layer, which is never run from a "
                "file. Save it with a registered layer in its place, and pass `--import MODULE`."
            ) from error
        raise
