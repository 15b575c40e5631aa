"""ONNX's elementwise operators, products and reductions, in `keras.ops`. All flows are float32."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from keras import ops

from gbn_keras.backend import Tensor
from gbn_keras.onnx_interpreter.values import Flow, Node, Untranslatable, Value

Operator = Callable[[Node], Any]


def _aligned(value: Value, rank: int, as_image: bool = False) -> Tensor:
    shape = (1,) * (rank - len(value.shape)) + tuple(value.shape)
    if isinstance(value, Flow):
        return value._replace(shape=shape).image() if as_image else value.stacked(shape)
    array = value.reshape(shape).astype("float32")
    return ops.convert_to_tensor(array.transpose(0, 2, 3, 1) if as_image else array[None])


def _combined(node: Node, function: Callable[..., Tensor], *values: Value) -> Flow:
    """`function` of values that broadcast against each other."""
    rank = len(node.shape)

    def keeps_the_batch(value: Value) -> bool:
        first = value.shape[0] if len(value.shape) == 4 else 1
        return first == (node.shape[0] if isinstance(value, Flow) else 1)

    has_image = any(isinstance(each, Flow) and each.is_image for each in values)
    as_image = rank == 4 and has_image and all(map(keeps_the_batch, values))
    result = function(*(_aligned(each, rank, as_image) for each in values))
    return Flow(ops.cast(result, "float32"), node.shape, as_image)


def _each(function: Callable[..., Tensor], **defaults: Any) -> Operator:
    """An elementwise function of one input, and then of the attributes in `defaults`."""

    def operator(node: Node) -> Flow:
        options = [node.attribute(*pair) for pair in defaults.items()]
        return node.inputs[0]._replace(tensor=function(node.inputs[0].tensor, *options))

    return operator


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda node: _combined(node, lambda *all: functools.reduce(function, all), *node.inputs)


def _unrounded(values: Tensor, rounded: Tensor) -> Tensor:
    """`rounded`, with the gradient of `values`."""
    return values + ops.stop_gradient(rounded - values)


def _power(node: Node) -> Flow:
    base, exponent = node.inputs
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.item() == 2:
        return _combined(node, ops.square, base)
    return _combined(node, ops.power, base, exponent)


def _clip(node: Node) -> Flow:
    x: Flow = node.inputs[0]
    if np.all(node.constant(1, "min") == 0) and np.all(node.constant(2, "max") == 6):
        # ONNX has no ReLU6, and a softened gradient should be that of the original.
        return x._replace(tensor=ops.relu6(x.tensor))
    # The upper bound comes first, as in `ops.clip`.
    for index, name, bound in ((2, "max", ops.minimum), (1, "min", ops.maximum)):
        # Exporters write "no bound" as the largest float, or as infinity.
        if abs(limit := np.float32(node.constant(index, name, np.inf)).item()) < 1e38:
            x = x._replace(tensor=bound(x.tensor, limit))
    return x


def _cast(node: Node) -> Flow:
    kind = onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to")).kind
    if kind == "b":
        return _each(lambda x: ops.cast(ops.not_equal(x, 0), "float32"))(node)
    return _each(ops.trunc if kind in "iu" else ops.copy)(node)


def _along(node: Node, values: Any, axis: int) -> np.ndarray:
    """A constant for each index of `axis`, or one for all, shaped to broadcast."""
    values = np.asarray(values, "float32")
    return values.reshape(-1, *[1] * (len(node.shape) - axis % len(node.shape) - 1))


def _quantize(node: Node) -> Flow:
    zero, axis = node.constant(2, default=np.zeros((), "uint8")), node.attribute("axis", 1)
    limits = np.iinfo(zero.dtype)

    def levels(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return ops.clip(_unrounded(x / scale, ops.round(x / scale)) + zero, limits.min, limits.max)

    factors = (_along(node, each, axis) for each in (node.constant(1), zero))
    return _combined(node, levels, node.inputs[0], *factors)


def _dequantize(node: Node) -> Flow:
    axis = node.attribute("axis", 1)
    factors = (_along(node, node.constant(index, default=0), axis) for index in (1, 2))
    return _combined(node, lambda x, scale, zero: (x - zero) * scale, node.inputs[0], *factors)


def _batch_normalization(node: Node) -> Flow:
    gamma, beta, mean, variance = (_along(node, node.constant(index), 1) for index in range(1, 5))
    scale = gamma / np.sqrt(variance + node.attribute("epsilon", 1e-5))
    return _combined(node, lambda x, a, b: x * a + b, node.inputs[0], scale, beta - mean * scale)


def _standardized(node: Node, first_axis: int, gamma: Any, beta: Any) -> Flow:
    x, rank = node.inputs[0].stacked(), len(node.shape)
    axes = tuple(range(1 + first_axis % rank, 1 + rank))
    centred = x - ops.mean(x, axes, keepdims=True)
    variance = ops.mean(ops.square(centred), axes, keepdims=True)
    unit = node.flow(centred * ops.rsqrt(variance + node.attribute("epsilon", 1e-5)))
    return _combined(node, lambda x, a, b: x * a + b, unit, gamma, beta)


def _instance_normalization(node: Node) -> Flow:
    return _standardized(node, 2, *(_along(node, node.constant(index), 1) for index in (1, 2)))


def _layer_normalization(node: Node) -> Flow:
    factors = node.constant(1), node.constant(2, default=np.zeros(()))
    return _standardized(node, node.attribute("axis", -1), *factors)


def _local_response(node: Node) -> Flow:
    size, channels = node.attribute("size"), np.arange(node.shape[1])
    offsets = channels[:, None] - channels
    window = ((offsets >= -((size - 1) // 2)) & (offsets <= size // 2)).astype("float32")
    x = node.inputs[0].image()
    sums = ops.matmul(ops.square(x), window * node.attribute("alpha", 1e-4) / size)
    divisor = ops.power(node.attribute("bias", 1.0) + sums, node.attribute("beta", 0.75))
    return Flow(x / divisor, node.shape, True)


def _product(node: Node, left: Value, right: Value) -> Flow:
    if isinstance(left, Flow) and isinstance(right, np.ndarray) and right.ndim <= 2:
        rows = ops.reshape(left.stacked(), (-1, len(right)))
        return node.flow(ops.matmul(rows, right.reshape(len(right), -1)))
    if min(len(left.shape), len(right.shape)) < 2:
        raise Untranslatable("it multiplies by a vector that depends on the images")
    rank = len(node.shape)
    return node.flow(ops.matmul(_aligned(left, rank), _aligned(right, rank)))


def _gemm(node: Node) -> Flow:
    def turned(value: Value, name: str) -> Value:
        if not node.attribute(name):
            return value
        if isinstance(value, Flow):
            return Flow(ops.swapaxes(value.stacked(), 1, 2), value.shape[::-1])
        return value.T

    (left, right), bias = node.inputs[:2], [*node.inputs, None][2]
    product = _product(node, turned(left, "transA"), turned(right, "transB"))
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    shift = np.zeros(()) if bias is None else bias
    return _combined(node, lambda x, y: alpha * x + beta * y, product, shift)


def _einsum(node: Node) -> Flow:
    given, _, result = node.attribute("equation").replace(" ", "").partition("->")
    batches = next(letter for letter in "zyxwvutsrq" if letter not in given)
    terms, operands = [], []
    for term, value in zip(given.split(","), node.inputs, strict=True):
        terms.append(batches + term if isinstance(value, Flow) else term)
        operands.append(value.stacked() if isinstance(value, Flow) else value)
    return node.flow(ops.einsum(f"{','.join(terms)}->{batches}{result}", *operands))


def _softmax(function: Callable[..., Tensor]) -> Operator:
    def operator(node: Node) -> Flow:
        axis = node.attribute("axis", -1 if node.opset >= 13 else 1) % len(node.shape)
        if node.opset >= 13:
            return node.flow(function(node.inputs[0].stacked(), axis=axis + 1))
        rows = (math.prod(node.shape[:axis]), math.prod(node.shape[axis:]))
        return node.flow(function(node.inputs[0].stacked(rows), axis=-1))

    return operator


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def operator(node: Node) -> Flow:
        x: Flow = node.inputs[0]
        rank = len(x.shape)
        every = range(2 if node.proto.op_type.startswith("Global") else 0, rank)
        axes = sorted(int(axis) % rank for axis in node.constant(1, "axes", ()))
        if not axes and node.attribute("noop_with_empty_axes"):
            return x
        if x.is_image and (axes or list(every)) == [2, 3]:
            reduced = function(x.tensor, axis=(1, 2), keepdims=True)
            return Flow(reduced, node.shape, True) if len(node.shape) == 4 else node.flow(reduced)
        return node.flow(function(x.stacked(), axis=tuple(axis + 1 for axis in axes or every)))

    return operator


def _length(x: Tensor, **options: Any) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(x), **options) + 1e-30)


def _unit_length(node: Node) -> Flow:
    x, axis = node.inputs[0].stacked(), node.attribute("axis", -1) % len(node.shape) + 1
    if node.attribute("p", 2) == 2:
        return node.flow(x / _length(x, axis=axis, keepdims=True))
    return node.flow(x / (ops.sum(ops.abs(x), axis, keepdims=True) + 1e-30))


def _argmax(node: Node) -> Flow:
    x: Flow = node.inputs[0]
    axis = node.attribute("axis", 0) % len(x.shape) + 1
    return node.flow(ops.cast(ops.argmax(x.stacked(), axis=axis), "float32"))


def _one_hot(node: Node) -> Flow:
    off, on = node.constant(2).astype("float32")
    indices, depth = ops.cast(node.inputs[0].stacked(), "int32"), int(node.constant(1).item())
    axis = node.attribute("axis", -1) % len(node.shape) + 1
    return node.flow(off + (on - off) * ops.one_hot(indices, depth, axis=axis, dtype="float32"))


OPERATORS: dict[str, Operator] = {
    "Abs": _each(ops.abs),
    "Add": _folded(ops.add),
    "And": _folded(ops.minimum),
    "ArgMax": _argmax,
    "BatchNormalization": _batch_normalization,
    "Cast": _cast,
    "Ceil": _each(ops.ceil),
    "Celu": _each(lambda x, alpha: alpha * ops.elu(x / alpha), alpha=1.0),
    "Clip": _clip,
    "Cos": _each(ops.cos),
    "DequantizeLinear": _dequantize,
    "Div": _folded(ops.divide),
    "Dropout": lambda node: node.inputs[0],
    "Einsum": _einsum,
    "Elu": _each(ops.elu, alpha=1.0),
    "Equal": _folded(ops.equal),
    "Erf": _each(ops.erf),
    "Exp": _each(ops.exp),
    "Floor": _each(ops.floor),
    "Gelu": _each(lambda x, form: ops.gelu(x, form == "tanh"), approximate="none"),
    "Gemm": _gemm,
    "GlobalAveragePool": _reduction(ops.mean),
    "GlobalMaxPool": _reduction(ops.max),
    "Greater": _folded(ops.greater),
    "GreaterOrEqual": _folded(ops.greater_equal),
    "HardSigmoid": _each(lambda x, a, b: ops.clip(a * x + b, 0.0, 1.0), alpha=0.2, beta=0.5),
    "HardSwish": _each(ops.hard_silu),
    "Identity": lambda node: node.inputs[0],
    "InstanceNormalization": _instance_normalization,
    "LRN": _local_response,
    "LayerNormalization": _layer_normalization,
    "LeakyRelu": _each(lambda x, alpha: ops.where(x < 0, alpha * x, x), alpha=0.01),
    "Less": _folded(ops.less),
    "LessOrEqual": _folded(ops.less_equal),
    "Log": _each(ops.log),
    "LogSoftmax": _softmax(ops.log_softmax),
    "LpNormalization": _unit_length,
    "MatMul": lambda node: _product(node, *node.inputs),
    "Max": _folded(ops.maximum),
    "Mean": lambda node: _combined(node, lambda *all: sum(all) / len(all), *node.inputs),
    "Min": _folded(ops.minimum),
    "Mish": _each(lambda x: x * ops.tanh(ops.softplus(x))),
    "Mul": _folded(ops.multiply),
    "Neg": _each(ops.negative),
    "Not": _each(lambda x: 1 - x),
    "OneHot": _one_hot,
    "Or": _folded(ops.maximum),
    "PRelu": _folded(lambda x, slope: ops.where(x < 0, slope * x, x)),
    "Pow": _power,
    "QuantizeLinear": _quantize,
    "Reciprocal": _each(ops.reciprocal),
    "ReduceL2": _reduction(_length),
    "ReduceLogSumExp": _reduction(ops.logsumexp),
    "ReduceMax": _reduction(ops.max),
    "ReduceMean": _reduction(ops.mean),
    "ReduceMin": _reduction(ops.min),
    "ReduceSum": _reduction(ops.sum),
    "ReduceSumSquare": _reduction(lambda x, **options: ops.sum(ops.square(x), **options)),
    "Relu": _each(ops.relu),
    "Round": _each(ops.round),
    "Selu": _each(lambda x, a, scale: scale * ops.elu(x, a), alpha=1.6732632, gamma=1.050701),
    "Sigmoid": _each(ops.sigmoid),
    "Sign": _each(ops.sign),
    "Sin": _each(ops.sin),
    "Softmax": _softmax(ops.softmax),
    "Softplus": _each(ops.softplus),
    "Softsign": _each(ops.softsign),
    "Sqrt": _each(ops.sqrt),
    "Sub": _folded(ops.subtract),
    "Sum": _folded(ops.add),
    "Tanh": _each(ops.tanh),
    "Where": lambda node: _combined(node, lambda c, a, b: ops.where(c > 0, a, b), *node.inputs),
}
