"""Writes TensorFlow's SavedModel folders."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from gbn_core.errors import InputError, brief
from gbn_core.metadata import SAVED_MODEL_FILE, Metadata


def write(function: Any, path: Path, metadata: Metadata) -> None:
    if tf.distribute.has_strategy():
        raise InputError("Export a SavedModel after the `with strategy.scope():` block, not in it.")
    signature = list(function.structured_input_signature[0])
    archive = keras.export.ExportArchive()

    def named(images: tf.Tensor) -> dict[str, tf.Tensor]:
        returned = function(images)
        return returned if isinstance(returned, dict) else {"logits": returned}

    archive.add_endpoint("serve", lambda images: named(images)["logits"], signature)
    archive.add_endpoint("serving_default", named, signature)
    try:
        archive.write_out(str(path), verbose=False)
    except tf.errors.OpError as error:
        raise OSError(brief(error)) from error
    (path / SAVED_MODEL_FILE).parent.mkdir()
    (path / SAVED_MODEL_FILE).write_text(metadata.to_json())
