"""Writes `.keras` files, with the metadata as one more member of the archive."""

import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

from gbn_core.destination import staged
from gbn_core.errors import InputError
from gbn_core.metadata import FILE_NAME, Metadata
from gbn_keras.export.classifiers import describe


def save_keras(classifier: Any, path: str | PathLike[str], metadata: Metadata) -> Path:
    """Saves the classifier to a new file that `keras.saving.load_model` opens too.

    The image shape and the gating are read from the classifier.
    """
    path = Path(path)
    if path.suffix != ".keras":
        raise InputError(f"Keras opens only files that end in .keras; got {path}.")
    classifier, metadata = describe(classifier, metadata)
    with staged(path) as draft:
        classifier.save(draft)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.writestr(FILE_NAME, metadata.to_json())
    return path
