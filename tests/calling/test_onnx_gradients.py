"""The differentiable copy of an ONNX file, against ONNX Runtime and finite differences."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

import gbn_keras as gbn
from gbn_keras.onnx_interpreter import arithmetic
from gbn_keras.onnx_interpreter.program import OPERATORS
from tests.calling.onnx_files import MS, RANDOM, floats, ints, linear_steps, normal, step, write
from tests.calling.tools import (
    IMAGES,
    LABELS,
    MEAN,
    STD,
    THREAT,
    exact_survivors,
    survivors,
)
from tests.helpers import REFERENCE, needs_reference

CONVOLUTION = step("Conv", normal(4, 3, 3, 3), normal(4), pads=[1, 1, 1, 1])
POSITIVE = step("Sigmoid")
AS_FLOAT = step("Cast", to=onnx.TensorProto.FLOAT)
CASES = {
    name: [step(name)]
    for name in (
        "Abs", "Celu", "Cos", "Dropout", "Elu", "Erf", "Exp", "Gelu", "GlobalAveragePool",
        "GlobalMaxPool", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "LogSoftmax",
        "LpNormalization", "Mish", "Neg", "Relu", "Selu", "Sigmoid", "Sin", "Softmax", "Softplus",
        "Softsign", "Tanh",
    )
}  # fmt: skip
CASES |= {name: [POSITIVE, step(name)] for name in ("Log", "Sqrt", "Reciprocal")}
CASES |= {name: [step(name), step("Add", "v0")] for name in ("Ceil", "Floor", "Round", "Sign")}
CASES |= {
    name: [step(name, normal(4, 1, 5))]
    for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "PRelu")
}
CASES |= {
    name: [step(name, floats(0.1)), step("Where", "v0", floats(2))]
    for name in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
}
CASES |= {
    name: [step("Less", floats(0.1)), step("Not"), step(name, "v1"), AS_FLOAT, step("Add", "v0")]
    for name in ("And", "Or")
}
CASES |= {
    f"Reduce{name}": [step(f"Reduce{name}", ints(*axes), keepdims=len(axes) - 1)]
    for name, axes in {
        "Mean": (2, 3), "Sum": (1,), "Max": (-1,), "Min": (1, 2), "L2": (2,), "SumSquare": (3, 2),
        "LogSumExp": (1,),
    }.items()
}  # fmt: skip
CASES |= {
    "strided": [step("Conv", normal(3, 4, 3, 2), strides=[2, 1], pads=[1, 0, 2, 1])],
    "same": [step("Conv", normal(3, 4, 2, 2), strides=[2, 2], auto_pad="SAME_LOWER")],
    "dilated": [step("Conv", normal(3, 4, 2, 2), dilations=[2, 3])],
    "grouped": [step("Conv", normal(6, 2, 3, 3), group=2)],
    "depthwise": [step("Conv", normal(8, 1, 3, 3), group=4, strides=[2, 2], pads=[1] * 4)],
    "transposed": [
        step("ConvTranspose", normal(4, 2, 3, 3), normal(2), strides=[2, 2], pads=[1] * 4,
             output_padding=[1, 1])
    ],
    "max pool": [step("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)],
    "average": [step("AveragePool", kernel_shape=[2, 2], strides=[2, 2])],
    "padded": [step("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)],
    "ceiling": [step("AveragePool", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)],
    "batch norm": [step("BatchNormalization", *normal(3, 4), normal(4) ** 2 + 1)],
    "instance norm": [step("InstanceNormalization", *normal(2, 4))],
    "layer norm": [step("LayerNormalization", *normal(2, 6, 5), axis=2)],
    "local response": [step("LRN", size=3, alpha=0.5)],
    "clip": [step("Clip", floats(-0.2)[0], floats(0.4)[0])],
    "power": [POSITIVE, step("Pow", floats(1.5)), step("Pow", floats(2))],
    "attention": [step("Transpose", perm=[0, 1, 3, 2]), step("MatMul", "v0")],
    "batch inside": [step("Transpose", perm=[1, 0, 2, 3]), step("MatMul", normal(5, 2))],
    "einsum": [step("Einsum", normal(5, 2), equation="abcd,de->abec")],
    "gemm": [step("Flatten"), step("Gemm", normal(3, 120), normal(3), transB=1, alpha=0.5)],
    "shapes": [step("Unsqueeze", ints(1)), step("Squeeze", ints(1)), step("Reshape", ints(1, -1))],
    "concat": [step("Concat", "^", axis=1), step("Concat", normal(1, 8, 1, 5), axis=2)],
    "slice": [step("Slice", ints(-1), ints(0), ints(2), ints(-2))],
    "split": [step("Split", ints(1, 3), axis=1), step("Mul", "rest")],
    "gather": [step("Gather", ints(2, 0, 0), axis=1), step("Tile", ints(1, 1, 2, 1))],
    "depth": [step("DepthToSpace", blocksize=2), step("SpaceToDepth", blocksize=2)],
    "expand": [step("GlobalAveragePool"), step("Expand", ints(1, 4, 2, 2))],
    "pad": [step("Pad", ints(0, 1, 1, 0, 0, 0, 2, 1), floats(0.3)[0])],
    "reflect": [step("Pad", ints(0, 0, 1, 2, 0, 0, 2, 1), mode="reflect")],
    "resize": [step("Resize", "", floats(1, 1, 1.5, 0.6), mode="linear")],
    "one hot": [
        step("ArgMax", axis=1, keepdims=0), step("OneHot", ints(4), floats(0, 1), axis=1),
        step("Mul", "v0"),
    ],
}  # fmt: skip
TOKENS = step("Reshape", ints(1, 15, 8))
CASES |= {
    "shift": [step("Add", floats(3))],
    "line": [TOKENS, step("Conv", normal(6, 5, 3), group=3, strides=[2], pads=[2, 1])],
    "line pool": [TOKENS, step("MaxPool", kernel_shape=[3], strides=[2], pads=[1, 1])],
    "transposed groups": [step("ConvTranspose", normal(4, 3, 2, 2), group=2, dilations=[2, 1])],
    "assignment": [step("ScatterND", ints(0, 2)[None], normal(1, 6, 5))],
    "sequence": [step("SplitToSequence", axis=1), step("SequenceAt", ints(-2)[0])],
    "fused product": [step(MS + "FusedMatMul", "^", transA=1, alpha=0.5)],
    "fused gelu": [step(MS + name, normal(5)) for name in ("BiasGelu", "FastGelu")]
    + [step(MS + "Gelu"), step(MS + "QuickGelu")],
    "skip": [TOKENS, step("Sin"), step(MS + "SkipLayerNormalization", "v1", *normal(3, 8))],
    "simplified skip": [
        TOKENS, step("SimplifiedLayerNormalization", normal(8)),
        step(MS + "SkipSimplifiedLayerNormalization", "v1", *normal(2, 8)),
    ],
    "self attention": [
        TOKENS,
        step(MS + "Attention", normal(8, 14), normal(14), "", "", normal(1, 2, 15, 15), num_heads=2,
             qkv_hidden_sizes=[4, 4, 6]),
    ],
    "heads": [TOKENS, step(MS + "MultiHeadAttention", "^", "^", normal(24), num_heads=2)],
}  # fmt: skip
NEW_CASES = {
    "group norm": [step("GroupNormalization", *normal(2, 4), num_groups=2)],
    "one attention": [step("Attention", "^", "^", normal(6, 6), is_causal=1)],
}
OLD_CASES = {
    "softmax": [step("Softmax", axis=2)],
    "attributes": [step("Clip", min=-0.3), step("Slice", starts=[1], ends=[3], axes=[1])],
    "mean": [step("ReduceMean", axes=[2]), step("Pad", pads=[0, 0, 1, 1, 0, 0, 0, 0])],
    "upsample": [step("Upsample", floats(1, 1, 2, 2))],
}


@pytest.mark.parametrize(
    ("steps", "opset"),
    [pytest.param(steps, 20, id=name) for name, steps in CASES.items()]
    + [pytest.param(steps, 23, id=name) for name, steps in NEW_CASES.items()]
    + [pytest.param(steps, 9, id=f"old {name}") for name, steps in OLD_CASES.items()],
)
def test_an_operator_gives_the_values_and_the_gradient_of_onnx_runtime(steps, opset, tmp_path):
    flat = step("Reshape", ints(1, -1))
    path = write(tmp_path / "model.onnx", [CONVOLUTION, *steps, flat], opset=opset)
    session = onnxruntime.InferenceSession(path)

    def original(images):
        batches = images.transpose(0, 3, 1, 2)[:, None]
        return np.concatenate([session.run(None, {"x": each})[0] for each in batches])

    images, wrapped = IMAGES[:9], gbn.wrap(path, returns="logits")
    direction, weights = normal(*images.shape), normal(original(images).shape[1])
    with tf.GradientTape() as tape:
        tape.watch(point := tf.constant(images))
        loss = tf.reduce_sum((found := wrapped(point)) * weights)
    np.testing.assert_allclose(found, original(images), atol=1e-4, rtol=1e-3)
    slopes = np.sum(tape.gradient(loss, point) * direction, (1, 2, 3))
    ahead, behind = (original(images + size * direction) @ weights for size in (3e-4, -3e-4))
    # A few images have a kink or a jump within the step.
    assert np.median(np.abs(slopes - (ahead - behind) / 6e-4)) <= 0.03 * np.abs(slopes).mean()


@pytest.mark.parametrize("batch", [1, 5, "n"])
def test_any_batch_size_gets_exact_attacks_through_a_saturated_softmax(batch, tmp_path):
    steps = linear_steps(step("Softmax"), scale=300)
    path = write(tmp_path / "model.onnx", steps, (batch, 3, 6, 5))
    report = gbn.evaluate(path, IMAGES, LABELS, THREAT, "quick")
    assert (report.survives["linf"] == exact_survivors()).all() and report.warnings == []
    assert report.convention["guessed"] == ["channels_first", "returns"]


@pytest.mark.parametrize("kind", ["float16", "quantised"])
def test_a_file_that_rounds_is_attacked_by_gradient_and_evaluated_as_it_is(kind, tmp_path):
    levels = floats(1 / 255)[0], np.zeros((), "uint8")
    rounding = [step("QuantizeLinear", *levels), step("DequantizeLinear", *levels)]
    if kind == "float16":
        steps, dtype = linear_steps(dtype="float16"), onnx.TensorProto.FLOAT16
    else:
        steps, dtype = rounding + linear_steps(), onnx.TensorProto.FLOAT
    report = gbn.evaluate(
        write(tmp_path / "m.onnx", steps, dtype=dtype), IMAGES, LABELS, THREAT, "pgd"
    )
    assert abs(report.union - exact_survivors().mean()) <= 2 / 24


def test_an_unknown_operator_falls_back_to_black_box_attacks(tmp_path):
    path = write(tmp_path / "model.onnx", linear_steps(step("Asinh")))
    report = gbn.evaluate(path, IMAGES, LABELS, THREAT, "quick")
    assert report.clean == 1 > report.union and "operator Asinh" in report.warnings[0]
    assert {row.access for row in report.attacks} == {"black-box"}


@pytest.mark.parametrize("is_seen_on_probes", [True, False])
def test_a_copy_that_disagrees_is_not_used(is_seen_on_probes, tmp_path, monkeypatch):
    def wrong(x):
        return -x if is_seen_on_probes else keras.ops.where(x == IMAGES[0, 0, 0, 0], 9.0, x)

    monkeypatch.setitem(OPERATORS, "Relu", arithmetic._each(wrong))
    path = write(tmp_path / "model.onnx", [step("Relu"), *linear_steps()])
    report = gbn.evaluate(path, IMAGES, LABELS, THREAT, "quick")
    assert "copy disagrees" in report.warnings[0] and report.clean == 1 > report.union
    assert {row.access for row in report.attacks} == {"black-box"}


@pytest.mark.parametrize("shape", [(1, 90), ("n", "a", "b", "c")])
def test_an_order_of_channels_that_cannot_be_told_is_refused(shape, tmp_path):
    path = write(tmp_path / "model.onnx", linear_steps(), shape)
    with pytest.raises(gbn.InputError, match="`channels_first=`"):
        survivors(path)
    assert survivors(gbn.wrap(path, channels_first=True), suite="pgd").mean() > 0.15


@pytest.mark.parametrize("form", ["onnx", "tf_saved_model"])
def test_gates_are_found_in_an_export_that_keras_made(form, tmp_path):
    model, path = gbn.models.lenet((16, 16, 1), 2), tmp_path / f"model.{form}"
    model(images := np.zeros((2, 16, 16, 1), "float32"))
    model.export(path, form, verbose=False)
    assert "--twin" in gbn.evaluate(path, images, [0, 1], THREAT, "none").warnings[0]


@needs_reference
def test_a_published_file_has_gradients():
    wrapped = gbn.wrap(REFERENCE / "resnet_2b.onnx", mean=MEAN, std=STD)
    images = RANDOM.random((8, 32, 32, 3), "float32")
    labels = np.argmax(wrapped(images), 1)
    found = gbn.attacks.PGD("linf", 0.1, steps=10)(wrapped, images, labels)
    assert (np.argmax(wrapped(found), 1) != labels).all()
