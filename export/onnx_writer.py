"""Converts a traced classifier to ONNX."""

import logging
import math
from pathlib import Path
from typing import Any

import keras
import onnx
import tensorflow as tf
import tf2onnx

from export.commands import UsageError
from export.metadata import Metadata
from export.onnx_layout import simplified
from export.runner import brief

OPSET = 17
MAX_BYTES = 2**31 - 2**24  # Protocol Buffers' limit, less room for the graph.


def require_small_enough(classifier: keras.Model) -> None:
    size = 4 * sum(math.prod(weight.shape) for weight in classifier.weights)
    if size > MAX_BYTES:
        raise UsageError(
            f"{classifier.name} has {size / 2**30:.1f} GB of weights, and an ONNX file holds 2 GB. "
            "Export a SavedModel, or use gates='pooled', which are far smaller than the paper's."
        )


def write(function: Any, path: Path, metadata: Metadata) -> None:
    signature = function.structured_input_signature[0]
    named = tf.function(lambda images: {"logits": function(images)}, autograph=False)
    converter_log = logging.getLogger("tf2onnx")
    level = converter_log.level
    converter_log.setLevel(logging.CRITICAL)  # It logs an unknown operator, and carries on.
    try:
        model, _ = tf2onnx.convert.from_function(named, signature, opset=OPSET)
        onnx.checker.check_model(model)
        model = simplified(model, scratch=path)
        onnx.checker.check_model(model, full_check=True)
    except Exception as error:
        raise UsageError(
            f"The model has no form in standard ONNX operators: {brief(error)}. "
            "Replace the layer that needs it, or export a SavedModel."
        ) from error
    finally:
        converter_log.setLevel(level)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.helper.set_model_props(model, metadata.to_properties())
    path.write_bytes(model.SerializeToString())
