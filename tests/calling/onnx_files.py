"""Writes small ONNX files."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.calling.tools import channels_first

MS = "com.microsoft."
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(0, 0.5, shape).astype("float32")


def floats(*values):
    return np.array(values, "float32")


def ints(*values):
    return np.array(values, "int64")


def write(path, steps, shape=(1, 3, 6, 5), opset=20, dtype=onnx.TensorProto.FLOAT):
    """Each step is (operator, other inputs, attributes). "x" is the input, "^" the step's own."""
    nodes, constants, last = [], [], "x"
    for number, (operator, others, attributes) in enumerate(steps):
        names = [last]
        for each in others:
            if not isinstance(each, str):
                constants.append(numpy_helper.from_array(each, f"c{len(constants)}"))
            names.append(constants[-1].name if not isinstance(each, str) else each)
        names = [last if name == "^" else name for name in names]
        outputs = [last := f"v{number}", *(["rest"] if operator == "Split" else [])]
        domain, _, operator = operator.rpartition(".")
        nodes.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
    inputs = [helper.make_tensor_value_info("x", dtype, shape)]
    outputs = [helper.make_empty_tensor_value_info(last)]
    graph = helper.make_graph(nodes, "test", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def step(operator, *others, **attributes):
    return operator, others, attributes


def linear_steps(*last, dtype="float32", scale=1):
    return [step("Flatten"), step("MatMul", (scale * channels_first()).astype(dtype)), *last]
