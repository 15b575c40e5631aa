"""Keeps a converted graph's features channels-first from one convolution to the next."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def simplified(model: onnx.ModelProto, scratch: Path) -> onnx.ModelProto:
    """An equivalent model in standard operators. It changes `model`, and overwrites `scratch`."""
    _reshape_factors_channels_first(model.graph)
    options = onnxruntime.SessionOptions()
    # Above the basic level, ONNX Runtime brings in operators of its own.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(scratch)
    options.log_severity_level = 4
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    result = onnx.load(scratch, format="protobuf")
    del result.opset_import[:]
    result.opset_import.extend(opset for opset in model.opset_import if not opset.domain)
    return result


def _reshape_factors_channels_first(graph: onnx.GraphProto) -> None:
    """Writes each reshape to `(batch, 1, 1, channels)` as a reshape and a transpose.

    A gated layer's scale and shift have that shape, so tf2onnx transposes the features to meet
    them, and back again. Once every operand comes from a transpose, the transposes cancel.
    """
    shapes = {
        constant.name: numpy_helper.to_array(constant).tolist()
        for constant in graph.initializer
        if list(constant.dims) == [4] and constant.data_type == onnx.TensorProto.INT64
    }
    nodes = []
    for node in graph.node:
        nodes.append(node)
        shape = shapes.get(node.input[1], []) if node.op_type == "Reshape" else []
        if shape[:3] == [-1, 1, 1] and shape[3] > 0:
            result = node.output[0]
            node.input[1], node.output[0] = f"{result}/shape", f"{result}/channels_first"
            target = np.array([-1, shape[3], 1, 1], np.int64)
            graph.initializer.append(numpy_helper.from_array(target, node.input[1]))
            nodes.append(helper.make_node("Transpose", node.output, [result], perm=[0, 2, 3, 1]))
    del graph.node[:]
    graph.node.extend(nodes)
