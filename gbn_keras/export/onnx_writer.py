"""Converts a traced classifier to ONNX."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from tf2onnx.optimizer import ConstFoldOptimizer, GlobalPoolOptimizer, TransposeOptimizer

from gbn_core.errors import InputError, brief
from gbn_core.metadata import GATES_KEY, Metadata
from gbn_keras.calling import gate_marks
from gbn_keras.export.onnx_layout import simplified

OPSET = 17
MAX_BYTES = 2**31 - 2**24  # Protocol Buffers' limit, less room for the graph.
# Few of tf2onnx's passes run, since each keeps a copy of the weights until the end.
_PASSES = (ConstFoldOptimizer, GlobalPoolOptimizer)


def require_small_enough(classifier: keras.Model) -> None:
    size = 4 * sum(math.prod(weight.shape) for weight in classifier.weights)
    if size > MAX_BYTES:
        raise InputError(
            f"{classifier.name} has {size / 2**30:.1f} GB of weights, and an ONNX file holds 2 GB. "
            "Export a SavedModel, or use gates='pooled', which are far smaller than the paper's."
        )


class Unconvertible(InputError):
    """`scopes` is the name of the node at fault, or else a message that may hold it."""

    def __init__(self, message: str, scopes: str) -> None:
        super().__init__(message)
        self.scopes = scopes


def write(function: Any, path: Path, metadata: Metadata) -> None:
    """`function` returns the logits, or a dictionary of outputs that has them as "logits"."""
    model, marks = onnx.ModelProto(), _marks(function)
    try:
        try:
            model = _convert(function, marks, (TransposeOptimizer, *_PASSES))
        except (ValueError, IndexError, KeyError, AssertionError):
            # Moving transposes fails on some graphs, such as hard_sigmoid's, and is only for speed.
            # ONNX Runtime moves them too, but leaves those before a gate's pooling.
            model = _convert(function, marks, _PASSES)
        _standardize_resizing(model.graph)
        onnx.checker.check_model(model)
        model = simplified(model, scratch=path)
        gates = _taken_from_the_outputs(model.graph, marks)
        onnx.checker.check_model(model, full_check=True)
    except MemoryError:
        raise
    except Exception as error:  # The converter, the checker and the runtime each have their own.
        unknown = [node.name for node in model.graph.node if not onnx.defs.has(node.op_type)]
        raise Unconvertible(
            f"The model has no form in standard ONNX operators: {brief(error)}.",
            unknown[0] if unknown else str(error),
        ) from error
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    marked = {GATES_KEY: json.dumps(gates)} if gates else {}
    onnx.helper.set_model_props(model, metadata.to_properties() | marked)
    path.write_bytes(model.SerializeToString())


def _marks(function: Any) -> list[list[str]]:
    """The names of each gated layer's branch weights and gate logits."""
    marks = gate_marks.marks_in(function.graph)
    return [[each.name for each in mark.outputs] for mark in marks]


def _taken_from_the_outputs(graph: onnx.GraphProto, marks: list[list[str]]) -> list[list[str]]:
    """As outputs, the marks outlast every optimiser. Returns the values that they are copies of."""
    names = {name for pair in marks for name in pair}
    for output in [each for each in graph.output if each.name in names]:
        graph.output.remove(output)
    originals = {}
    for node in reversed(list(graph.node)):
        if node.op_type == "Identity" and node.output[0] in names:
            originals[node.output[0]] = node.input[0]
            names.add(node.input[0])
            graph.node.remove(node)

    def original(name: str) -> str:
        return original(originals[name]) if name in originals else name

    for node in graph.node:
        node.input[:] = map(original, list(node.input))
    return [list(map(original, pair)) for pair in marks]


def _standardize_resizing(graph: onnx.GraphProto) -> None:
    """tf2onnx writes nearest resizing in a mode that ONNX has dropped. This one is the same."""
    for node in graph.node:
        settings = {each.name: each for each in node.attribute}
        mode = settings.get("coordinate_transformation_mode")
        if mode is not None and mode.s == b"tf_half_pixel_for_nn":
            mode.s, settings["nearest_mode"].s = b"half_pixel", b"round_prefer_ceil"


def _convert(function: Any, marks: list[list[str]], passes: tuple[type, ...]) -> onnx.ModelProto:
    returned = function.structured_outputs
    keys = sorted(returned) if isinstance(returned, dict) else ["logits"]
    names = dict(zip(keys, (each.name for each in function.outputs), strict=False))
    outputs = {names.pop("logits"): "logits"} | {name: key for key, name in names.items()}
    ends = [function.inputs[0].name], [*outputs, *(name for pair in marks for name in pair)]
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
                tensors_to_rename={ends[0][0]: "images", **outputs},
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
