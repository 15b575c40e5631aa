"""Converts a traced classifier to ONNX."""

import logging
import math
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from tf2onnx.optimizer import ConstFoldOptimizer, GlobalPoolOptimizer, TransposeOptimizer

from gbn_core.errors import InputError, brief
from gbn_core.metadata import Metadata
from gbn_keras.export.onnx_layout import simplified
from gbn_keras.layers.inspection import all_layers

OPSET = 17
MAX_BYTES = 2**31 - 2**24  # Protocol Buffers' limit, less room for the graph.


def require_small_enough(classifier: keras.Model) -> None:
    size = 4 * sum(math.prod(weight.shape) for weight in classifier.weights)
    if size > MAX_BYTES:
        raise InputError(
            f"{classifier.name} has {size / 2**30:.1f} GB of weights, and an ONNX file holds 2 GB. "
            "Export a SavedModel, or use gates='pooled', which are far smaller than the paper's."
        )


def write(function: Any, path: Path, metadata: Metadata, classifier: keras.Model) -> None:
    model = onnx.ModelProto()
    try:
        try:
            model = _convert(
                function, (TransposeOptimizer, ConstFoldOptimizer, GlobalPoolOptimizer)
            )
        except (ValueError, IndexError, KeyError, AssertionError):
            # Moving transposes fails on some graphs, such as hard_sigmoid's, and is only for speed.
            model = _convert(function, (ConstFoldOptimizer, GlobalPoolOptimizer))
        _standardize_resizing(model.graph)
        onnx.checker.check_model(model)
        model = simplified(model, scratch=path)
        onnx.checker.check_model(model, full_check=True)
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"The model has no form in standard ONNX operators: {brief(error)}. Replace "
            f"{_culprit(model, str(error), classifier)}, or export a SavedModel."
        ) from error
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.helper.set_model_props(model, metadata.to_properties())
    path.write_bytes(model.SerializeToString())


def _standardize_resizing(graph: onnx.GraphProto) -> None:
    """tf2onnx writes nearest resizing in a mode that ONNX has dropped. This one is the same."""
    for node in graph.node:
        settings = {each.name: each for each in node.attribute}
        mode = settings.get("coordinate_transformation_mode")
        if mode is not None and mode.s == b"tf_half_pixel_for_nn":
            mode.s, settings["nearest_mode"].s = b"half_pixel", b"round_prefer_ceil"


def _culprit(model: onnx.ModelProto, message: str, classifier: keras.Model) -> str:
    """The layer behind a failed conversion. A node's name holds those of the layers around it."""
    unknown = [node.name for node in model.graph.node if not onnx.defs.has(node.op_type)]
    layers = {layer.name: layer for layer in all_layers(classifier)}
    for scope in reversed(re.findall(r"[\w.-]+(?=/)", (unknown or [message])[0])):
        # TensorFlow numbers a scope that comes twice.
        if layer := layers.get(scope) or layers.get(re.sub(r"_\d+$", "", scope)):
            activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
            detail = "" if activation == "linear" else f" with {activation}"
            return f"the layer {layer.name} ({type(layer).__name__}{detail})"
    return "the layer that needs it"


def _convert(function: Any, passes: tuple[type, ...]) -> onnx.ModelProto:
    """Runs few of tf2onnx's passes: each keeps a copy of the weights until the end."""
    ends = [function.inputs[0].name], [function.outputs[0].name]
    log = logging.getLogger("tf2onnx")
    level = log.level
    log.setLevel(logging.CRITICAL)  # The checker names an unknown operator, in one message.
    try:
        with tf.device("/cpu:0"):
            frozen = tf2onnx.tf_loader.from_function(function, *ends)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(frozen, name="")
            converted = tf2onnx.tfonnx.process_tf_graph(
                graph,
                continue_on_error=True,
                opset=OPSET,
                input_names=ends[0],
                output_names=ends[1],
                tensors_to_rename={ends[0][0]: "images", ends[1][0]: "logits"},
                custom_op_handlers={"Erfc": (_erfc, []), "Expm1": (_expm1, [])},
            )
        for optimizer in passes:
            converted = optimizer().optimize(converted, 0)
        converted.topological_sort(converted.get_nodes())
        return converted.make_model("An image classifier exported by gbn-keras.")
    finally:
        log.setLevel(level)


def _erfc(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """Writes `erfc`, which GELU uses and ONNX lacks, as `1 - erf`."""
    one = graph.make_const(f"{name}/one", np.array(1, np.float32))
    erf = graph.make_node("Erf", [node.input[0]])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _expm1(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """Writes `expm1`, which CELU uses, as `exp - 1`."""
    one = graph.make_const(f"{name}/one", np.array(1, np.float32))
    exp = graph.make_node("Exp", [node.input[0]])
    node.type = "Sub"
    graph.replace_inputs(node, [exp.output[0], one.output[0]])
