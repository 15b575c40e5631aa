"""Writes and reads TensorFlow's SavedModel folders."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from export.commands import UsageError
from export.metadata import FILE_NAME, Metadata
from export.runner import LoadedModel, brief, checked_image_shape, in_batches, logits_name

# TensorFlow sets this folder aside for other programs' files.
_METADATA = Path("assets.extra", FILE_NAME)


def write(function: Any, path: Path, metadata: Metadata) -> None:
    if tf.distribute.has_strategy():
        raise UsageError("Export a SavedModel after the `with strategy.scope():` block, not in it.")
    signature = list(function.structured_input_signature[0])
    archive = keras.export.ExportArchive()
    archive.add_endpoint("serve", lambda images: function(images), signature)
    archive.add_endpoint("serving_default", lambda images: {"logits": function(images)}, signature)
    try:
        archive.write_out(str(path), verbose=False)
    except tf.errors.OpError as error:
        raise OSError(brief(error)) from error
    (path / _METADATA).parent.mkdir()
    (path / _METADATA).write_text(metadata.to_json())


def read(path: Path) -> LoadedModel:
    metadata = Metadata()
    if (path / _METADATA).exists():
        metadata = Metadata.from_json((path / _METADATA).read_bytes(), path)
    program = tf.saved_model.load(str(path))
    if "serving_default" not in program.signatures:
        raise UsageError(
            f"{path} has no serving_default signature. Write it with `keras.Model.export`."
        )
    signature = program.signatures["serving_default"]
    inputs = signature.structured_input_signature[1]
    shape = checked_image_shape(
        path, [(spec.shape.as_list(), spec.dtype.name) for spec in inputs.values()]
    )
    [(name, spec)] = inputs.items()
    output = logits_name(path, list(signature.structured_outputs))

    def function(images: tf.Tensor) -> tf.Tensor:
        # Through `program`, which owns the variables and so has to stay alive.
        outputs = program.signatures["serving_default"](**{name: tf.cast(images, spec.dtype)})
        return tf.cast(outputs[output], tf.float32)

    predict = in_batches(function, shape, spec.shape[0])
    return LoadedModel("saved_model", path, metadata, shape, predict, function)
