"""The forms that ONNX Runtime's tools, and model caches, give a file."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16

import gbn_keras as gbn
from gbn_core.errors import InputError
from gbn_keras.calling.wrapped import classifier_of
from gbn_keras.onnx_interpreter import Program, Untranslatable
from gbn_keras.onnx_interpreter.program import OPERATORS
from tests.calling.onnx_files import MS, floats, ints, linear_steps, step, write
from tests.calling.tools import IMAGES, LABELS, LOGITS, THREAT, exact_survivors

INPUTS = np.ascontiguousarray(IMAGES.transpose(0, 3, 1, 2))
ANY_BATCH = ("n", 3, 6, 5)
RANDOM = np.random.default_rng(0)


def weights(*shape):
    return RANDOM.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("float32")


def levels(*shape):
    return RANDOM.integers(0, 256, shape, "uint8")


NETWORK = [
    step("Conv", weights(32, 3, 3, 3), weights(1, 32)[0], pads=[1] * 4),
    step("Relu"),
    step("Conv", weights(32, 1, 3, 3), group=32, pads=[1] * 4),
    step("Clip", *floats(0, 6)),
    step("Conv", weights(32, 32, 3, 3), pads=[1] * 4),
    step("Add", "v1"),
    step("LeakyRelu", alpha=0.2),
    step("GlobalAveragePool"),
    step("Conv", weights(32, 32, 1, 1)),
    step("Sigmoid"),
    step("Mul", "v6"),
    step("Conv", weights(20, 32, 1, 1)),
    step("Resize", "", floats(1, 1, 2, 2), coordinate_transformation_mode="asymmetric",
         nearest_mode="floor"),
    step("MaxPool", kernel_shape=[2, 2], strides=[2, 2]),
    step("AveragePool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    step("Concat", "^", axis=2),
    step("Flatten"),
    step("Gemm", weights(16, 360), weights(1, 16)[0], transB=1),
    step("LeakyRelu", alpha=0.5),
    step("MatMul", weights(16, 4)),
]  # fmt: skip


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": INPUTS}])

    def get_next(self):
        return next(self.batches, None)


def static(form):
    # With 7 bits, no CPU saturates its products.
    options = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    return lambda path: quantization.quantize_static(path, path, Calibration(), form, **options)


def dynamic(path):
    quantization.quantize_dynamic(path, path, weight_type=QuantType.QUInt8)


def optimised(level):
    def optimise(path):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(path.read_bytes(), options)

    return optimise


def halved(path):
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)


EVERYTHING = optimised("ORT_ENABLE_ALL")
TOOLS = {
    "QDQ": [static(QuantFormat.QDQ)],
    "QOperator": [static(QuantFormat.QOperator)],
    "dynamic": [dynamic],
    "float16": [halved],
    "fused": [optimised("ORT_ENABLE_EXTENDED")],
    "blocked": [EVERYTHING],
    "QDQ, optimised": [static(QuantFormat.QDQ), EVERYTHING],
    "dynamic, optimised": [dynamic, EVERYTHING],
}


def written(path, steps, *tools):
    model = onnx.load(write(path, steps, ANY_BATCH))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(model, path)
    for tool in tools:
        tool(path)
    return path


def gap_and_gradient(path):
    """How far the translation is from ONNX Runtime, as a share of the largest output."""
    session, inputs = onnxruntime.InferenceSession(path), INPUTS[:6]
    expected = np.stack([session.run(None, {"x": each[None]})[0].ravel() for each in inputs])
    program = Program(path, {"x": INPUTS[-1:]}, session.get_outputs()[0].name)
    with tf.GradientTape() as tape:
        tape.watch(point := tf.constant(inputs))
        score = (found := program(point, False)[0])[:, 0]
    gradient = tape.gradient(score, point).numpy().ravel()
    gap = np.abs(found - expected).max() / np.abs(expected).max()
    return gap, gradient / np.linalg.norm(gradient)


@pytest.mark.parametrize("form", TOOLS)
def test_a_form_has_its_own_values_and_the_gradient_of_its_source(form, tmp_path):
    _, expected = gap_and_gradient(written(tmp_path / "source.onnx", NETWORK))
    gap, gradient = gap_and_gradient(written(tmp_path / "form.onnx", NETWORK, *TOOLS[form]))
    assert gap < (1e-5 if form in ("fused", "blocked") else 0.02) and gradient @ expected > 0.95


SCALE, ZERO = floats(0.01)[0], np.uint8(100)
TO_LEVELS, TO_FLOATS = (step(name, SCALE, ZERO) for name in ("QuantizeLinear", "DequantizeLinear"))
FACTORS = (SCALE, ZERO)
RARER = {
    "attention": [
        step("Reshape", ints(1, 9, 10)), TO_LEVELS,
        step(MS + "QAttention", levels(10, 30), weights(1, 30)[0], SCALE, SCALE, "", ZERO,
             np.uint8(128), num_heads=2),
    ],
    "where": [
        TO_LEVELS, step("Cast", to=onnx.TensorProto.INT32), step("Less", np.int32(150)),
        step(MS + "QLinearWhere", levels(5), *FACTORS, "v0", 2 * SCALE, ZERO, 3 * SCALE, ZERO),
        TO_FLOATS, step("Add", "x"),
    ],
    "4 bits": [
        step("Flatten"),
        step(MS + "MatMulNBits", levels(4, 3, 16), weights(4, 3).ravel(), K=90, N=4, bits=4,
             block_size=32),
    ],
    "4-bit floats": [
        step("Flatten"),
        step(MS + "MatMulBnb4", levels(180), weights(1, 12)[0], K=90, N=4, block_size=32,
             quant_type=1),
    ],
}  # fmt: skip


@pytest.mark.parametrize("name", RARER)
def test_a_rarer_quantised_operator_has_its_values_and_a_gradient(name, tmp_path):
    gap, gradient = gap_and_gradient(write(tmp_path / "model.onnx", RARER[name]))
    assert gap < 0.02 and np.isfinite(gradient).all()


def test_a_quantised_softmax_that_rounds_to_zero_is_attacked_by_its_scores(tmp_path):
    steps = linear_steps(step("Softmax"), scale=10)
    path = written(tmp_path / "model.onnx", steps, static(QuantFormat.QOperator))
    assert (onnxruntime.InferenceSession(path).run(None, {"x": INPUTS})[0] == 0).mean() > 0.5
    report = gbn.evaluate(path, IMAGES, LABELS, THREAT, "pgd")
    assert abs(report.union - exact_survivors().mean()) <= 2 / 24


@pytest.mark.parametrize(("error", "is_used"), [(0.15, True), (3.0, False)])
def test_a_copy_may_be_off_by_what_rounding_explains(error, is_used, tmp_path, monkeypatch):
    def shifted(node):
        return node.inputs[0]._replace(tensor=node.inputs[0].tensor + error)

    # A step of one level moves the outputs by far more than a tenth.
    ripples = [TO_LEVELS, TO_FLOATS, step("Mul", floats(30)), step("Sin"), step("Dropout")]
    monkeypatch.setitem(OPERATORS, "Dropout", shifted)
    path = write(tmp_path / "model.onnx", [*ripples, step("Flatten")])
    assert classifier_of(path, IMAGES).is_differentiable == is_used


def test_dynamic_quantisation_answers_each_image_as_if_alone(tmp_path):
    classifier = classifier_of(written(tmp_path / "model.onnx", linear_steps(), dynamic), IMAGES)
    dim = np.concatenate([IMAGES[:1] / 10, IMAGES])
    assert (classifier.outputs(dim)[0] == classifier.outputs(dim[:1])).all()
    # Going around each of a deep model's roundings would take a backward pass of its own.
    assert "straight-through" not in classifier.hidden_gradients()


def test_a_branch_that_only_shapes_decide_is_followed(tmp_path):
    def branch(operator):
        ends = [helper.make_empty_tensor_value_info(operator)]
        return helper.make_graph([helper.make_node(operator, ["x"], [operator])], "b", [], ends)

    branches = {"then_branch": branch("Asinh"), "else_branch": branch("Sin")}
    steps = [step("Size"), step("Equal", ints(1)[0]), step("If", **branches)]
    assert gap_and_gradient(write(tmp_path / "model.onnx", steps, ANY_BATCH))[0] < 1e-6


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_weights_may_be_links_into_a_cache(link, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    model = onnx.load(write(blobs / "a", linear_steps()), "protobuf")
    onnx.save(model, blobs / "a", "protobuf", save_as_external_data=True, location="weights")
    link((blobs / "weights").rename(blobs / "b"), snapshot / "weights")
    link(blobs / "a", snapshot / "model.onnx")
    classifier = classifier_of(snapshot / "model.onnx", IMAGES)
    assert classifier.is_differentiable
    np.testing.assert_allclose(classifier.predict_logits(IMAGES), LOGITS, atol=1e-4)


def test_no_file_outside_the_folder_is_read_as_weights(tmp_path):
    (tmp_path / "inner").mkdir(), (tmp_path / "private").write_bytes(bytes(4))
    model = onnx.load(path := write(tmp_path / "inner/model.onnx", linear_steps()))
    unused = numpy_helper.from_array(floats(0), "unused")
    unused.data_location = onnx.TensorProto.EXTERNAL
    unused.external_data.add(key="location", value="../private")
    unused.ClearField("raw_data")
    model.graph.initializer.append(unused)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(Untranslatable, match="no file in its folder"):
        Program(path, {"x": INPUTS[:1]}, "v1")


def test_weights_that_cannot_be_read_are_named(tmp_path):
    (tmp_path / "cache").mkdir(), (tmp_path / "work").mkdir()
    path, weights = tmp_path / "work/model.onnx", tmp_path / "work/weights"
    model = onnx.load(write(path, linear_steps()))
    onnx.save(model, path, save_as_external_data=True, location="weights")
    moved = weights.rename(tmp_path / "cache/0f3a")
    with pytest.raises(InputError, match="weights, which is missing"):
        classifier_of(path, IMAGES)
    weights.symlink_to(moved)
    with pytest.raises(InputError, match=r"leads out of its folder.*hard link"):
        classifier_of(path, IMAGES)
