"""ONNX's own tests of its operators: the translation passes each, or refuses it."""

import contextlib

import numpy as np
import onnx
import pytest
from keras import ops
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from gbn_keras.onnx_interpreter import Program, Untranslatable
from gbn_keras.onnx_interpreter.program import OPERATORS

# A file that ONNX Runtime does not run is refused before any translation.
REFUSALS = (
    Untranslatable, runtime.Fail, runtime.InvalidGraph, runtime.NotImplemented,
    runtime.RuntimeException,
)  # fmt: skip


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def translated(case, path):
    """Its outputs, with the first input as the one image of a batch and the others as weights."""
    [(inputs, _)], model = case.data_sets, onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, (first, *others) = model.graph, (np.asarray(as_array(each)) for each in inputs)
    names = [each.name for each in graph.input]
    graph.initializer.extend(map(numpy_helper.from_array, others, names[1:]))
    graph.initializer.append(numpy_helper.from_array(np.array(first.shape, "int64"), "its shape"))
    graph.node.insert(0, helper.make_node("Reshape", ["images", "its shape"], names[:1]))
    kind, row = graph.input[0].type.tensor_type.elem_type, first.reshape(1, -1)
    del graph.input[:]
    graph.input.append(helper.make_tensor_value_info("images", kind, row.shape))
    # ONNX Runtime lacks the oldest and the newest versions of some operators.
    model.opset_import[0].version = np.clip(model.opset_import[0].version, 7, 24)
    onnx.save(model, path)
    for output in graph.output:
        # It is traced on other values than it is given, as in an evaluation.
        program = Program(path, {"images": row[:, ::-1].copy()}, output.name)
        yield ops.convert_to_numpy(program(ops.convert_to_tensor(row.astype("float32")), False)[0])


def is_of_numbers(case):
    [(inputs, outputs)] = case.data_sets
    values = list(map(as_array, (*inputs, *outputs)))
    are_arrays = all(isinstance(each, np.ndarray | np.generic) for each in values)
    return bool(inputs) and are_arrays and all(each.dtype.char in "?bBhHiIlLefd" for each in values)


def outcome(case, path):
    """A later output, such as the mean of a normalization, may be refused alone."""
    verdict = "refused"
    with contextlib.suppress(*REFUSALS):
        for found, value in zip(translated(case, path), case.data_sets[0][1], strict=True):
            expected = as_array(value)
            slack = 4e-3 if expected.dtype == "float16" else 1e-5
            expected = expected.reshape(1, -1).astype("float32")
            if found.shape != expected.shape or not np.allclose(found, expected, 2e-3, slack, True):
                return "wrong"
            verdict = "passed"
    return verdict


@pytest.mark.filterwarnings("ignore")
def test_each_passes_or_is_refused(tmp_path):
    outcomes = {
        (case.name, case.model.graph.node[0].op_type): outcome(case, tmp_path / "model.onnx")
        for case in collect_testcases()
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in OPERATORS
        if is_of_numbers(case)
    }
    assert [name for (name, _), found in outcomes.items() if found == "wrong"] == []
    passed = [operator for (_, operator), found in outcomes.items() if found == "passed"]
    assert len(passed) > 0.75 * len(outcomes)
    # Sequences are no arrays, and Upsample is too old. They have tests of their own.
    untested = set(filter(onnx.defs.has, OPERATORS)) - set(passed)
    assert untested <= {"SequenceAt", "SplitToSequence", "Upsample"}
