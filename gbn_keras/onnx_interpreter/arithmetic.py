"""ONNX's elementwise operators, products and reductions, in `keras.ops`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from gbn_keras.backend import Tensor
from gbn_keras.onnx_interpreter.values import Flow, Node, Operator, Value, aligned, combined


def _each(function: Callable[..., Tensor], **defaults: Any) -> Operator:
    """An elementwise function of one input, and then of the attributes in `defaults`."""

    def operator(node: Node) -> Flow:
        options = [node.attribute(*pair) for pair in defaults.items()]
        result = function(node.inputs[0].tensor, *options)
        return node.inputs[0]._replace(tensor=ops.cast(result, "float32"))

    return operator


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda node: combined(lambda *all: functools.reduce(function, all), *node.inputs)


def _in_its_type(operator: Operator, has_fraction: bool = False) -> Operator:
    """Where the result is an integer, it loses its fraction, and a narrow one wraps around."""

    def typed(node: Node) -> Flow:
        result, dtype = operator(node), node.dtypes[1]
        if dtype.kind not in "iu":
            return result
        values = ops.trunc(result.tensor) if has_fraction else result.tensor
        if dtype.itemsize <= 2:
            lowest = float(np.iinfo(dtype).min)
            values = ops.mod(values - lowest, 256.0**dtype.itemsize) + lowest
        return result._replace(tensor=values)

    return typed


def _power(node: Node) -> Flow:
    base, exponent = node.inputs
    if isinstance(exponent, np.ndarray) and exponent.shape in ((), (1,)) and exponent.item() == 2:
        return combined(ops.square, base).reshape(node.shape)
    return combined(ops.power, base, exponent)


def _clip(node: Node) -> Flow:
    x: Flow = node.inputs[0]
    low, high = (
        np.float32(node.constant(*place)).item()
        for place in ((1, "min", -np.inf), (2, "max", np.inf))
    )
    if (low, high) == (0, 6):
        # ONNX has no ReLU6, and a softened gradient should be that of the original.
        return x._replace(tensor=ops.relu6(x.tensor))
    # The upper bound comes first, as in `ops.clip`. It also wins where the two cross.
    for limit, bound in ((high, ops.minimum), (min(low, high), ops.maximum)):
        # Exporters write "no bound" as the largest float, or as infinity.
        if abs(limit) < 1e38:
            x = x._replace(tensor=bound(x.tensor, limit))
    return x


def _cast(node: Node) -> Flow:
    before, after = node.dtypes
    if after.kind == "b":
        return _each(lambda x: ops.not_equal(x, 0))(node)
    if np.can_cast(before, after):
        return node.inputs[0]
    return _in_its_type(_each(ops.copy), has_fraction=before.kind == "f")(node)


def _dropout(node: Node) -> Flow:
    node.refuse("training mode", node.constant(2) and node.constant(1, default=0.5))
    return node.inputs[0]


def _is_infinite(x: Tensor, negative: int, positive: int) -> Tensor:
    return ops.where(ops.isinf(x), ops.where(x < 0, negative, positive), 0)


def product(node: Node) -> Value:
    """As `numpy.matmul` of the first two inputs."""
    left, right = node.inputs[:2]
    if isinstance(right, np.ndarray):
        if isinstance(left, np.ndarray):
            return left @ right
        if right.ndim <= 2:
            columns = right.reshape(len(right), -1)
            matrix = node.once("matrix", lambda: ops.convert_to_tensor(columns.astype("float32")))
            return node.flow(ops.matmul(ops.reshape(left.stacked(), (-1, len(right))), matrix))
    right = right.reshape((*right.shape, 1)) if len(right.shape) == 1 else right
    rank = max(len(left.shape), len(right.shape))
    return node.flow(ops.matmul(aligned(left, rank), aligned(right, rank)))


def turned_product(node: Node) -> Value:
    """With the transpositions and the factor that the node's attributes ask for."""

    def turned(value: Value, letter: str) -> Value:
        order = list(range(len(value.shape)))
        if node.attribute(f"transBatch{letter}"):
            order = [*order[1:-1], 0, order[-1]]
        if node.attribute(f"trans{letter}"):
            order[-2:] = order[:-3:-1]
        return value if order == sorted(order) else value.transpose(order)

    result = product(node.on(*map(turned, node.inputs[:2], "AB")))
    alpha = node.attribute("alpha", 1.0)
    return result if alpha == 1 else combined(lambda x: alpha * x, result)


def gemm(node: Node) -> Flow:
    beta = node.attribute("beta", 1.0)
    return combined(lambda x, y: x + beta * y, turned_product(node), node.input(2, 0))


def _einsum(node: Node) -> Flow:
    given, arrow, result = node.attribute("equation").replace(" ", "").partition("->")
    if not arrow:
        single = sorted(each for each in given if each.isalpha() and given.count(each) == 1)
        result = ("..." if "..." in given else "") + "".join(single)
    batches = next(letter for letter in "zyxwvutsrq" if letter not in given)
    terms, operands = [], []
    for term, value in zip(given.split(","), node.inputs, strict=True):
        terms.append(batches + term if isinstance(value, Flow) else term)
        operands.append(value.stacked() if isinstance(value, Flow) else value.astype("float32"))
    return node.flow(ops.einsum(f"{','.join(terms)}->{batches}{result}", *operands))


def _softmax(function: Callable[..., Tensor]) -> Operator:
    def operator(node: Node) -> Flow:
        # QLinearSoftmax names the opset that it stands for.
        is_new = node.attribute("opset", node.opset) >= 13
        axis = node.attribute("axis", -1 if is_new else 1) % len(node.shape)
        if is_new:
            return node.flow(function(node.inputs[0].stacked(), axis=axis + 1))
        rows = (math.prod(node.shape[:axis]), math.prod(node.shape[axis:]))
        return node.flow(function(node.inputs[0].stacked(rows), axis=-1))

    return operator


def _reduction(function: Callable[..., Tensor], is_global: bool = False) -> Operator:
    def operator(node: Node) -> Flow:
        x: Flow = node.inputs[0]
        rank = len(x.shape)
        axes = sorted(int(axis) % rank for axis in node.constant(1, "axes", ()))
        if not axes and not node.attribute("noop_with_empty_axes"):
            axes = list(range(2 if is_global else 0, rank))
        if not axes:
            return node.flow(function(x.stacked((*x.shape, 1)), axis=-1))
        if x.is_image and axes == [2, 3]:
            reduced = function(x.tensor, axis=(1, 2), keepdims=True)
            return Flow(reduced, node.shape, True) if len(node.shape) == 4 else node.flow(reduced)
        return node.flow(function(x.stacked(), axis=tuple(axis + 1 for axis in axes)))

    return _in_its_type(operator, has_fraction=True)


def length(x: Tensor, **options: Any) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(x), **options) + 1e-30)


def _place_of(function: Callable[..., Tensor]) -> Operator:
    def operator(node: Node) -> Flow:
        x: Flow = node.inputs[0]
        axis = node.attribute("axis", 0) % len(x.shape)
        if node.attribute("select_last_index"):
            places = x.shape[axis] - 1 - function(ops.flip(x.stacked(), axis + 1), axis=axis + 1)
        else:
            places = function(x.stacked(), axis=axis + 1)
        return node.flow(ops.cast(places, "float32"))

    return operator


def _one_hot(node: Node) -> Flow:
    off, on = node.constant(2).astype("float32")
    indices, depth = ops.cast(node.inputs[0].stacked(), "int32"), int(node.constant(1).item())
    indices = ops.where(indices < 0, indices + depth, indices)
    axis = node.attribute("axis", -1) % len(node.shape) + 1
    return node.flow(off + (on - off) * ops.one_hot(indices, depth, axis=axis, dtype="float32"))


def _swish(x: Tensor, alpha: float) -> Tensor:
    return x * ops.sigmoid(alpha * x)


OPERATORS: dict[str, Operator] = {
    "Abs": _each(ops.abs),
    "Add": _in_its_type(_folded(ops.add)),
    "And": _folded(ops.minimum),
    "ArgMax": _place_of(ops.argmax),
    "ArgMin": _place_of(ops.argmin),
    "Cast": _cast,
    "CastLike": _cast,
    "Ceil": _each(ops.ceil),
    "Celu": _each(lambda x, alpha: alpha * ops.elu(x / alpha), alpha=1.0),
    "Clip": _clip,
    "Cos": _each(ops.cos),
    "Div": _in_its_type(_folded(ops.divide), has_fraction=True),
    "Dropout": _dropout,
    "Einsum": _einsum,
    "Elu": _each(ops.elu, alpha=1.0),
    "Equal": _folded(ops.equal),
    "Erf": _each(ops.erf),
    "Exp": _each(ops.exp),
    "Floor": _each(ops.floor),
    "Gelu": _each(lambda x, form: ops.gelu(x, form == "tanh"), approximate="none"),
    "Gemm": gemm,
    "GlobalAveragePool": _reduction(ops.mean, is_global=True),
    "GlobalMaxPool": _reduction(ops.max, is_global=True),
    "Greater": _folded(ops.greater),
    "GreaterOrEqual": _folded(ops.greater_equal),
    "HardSigmoid": _each(lambda x, a, b: ops.clip(a * x + b, 0.0, 1.0), alpha=0.2, beta=0.5),
    "HardSwish": _each(ops.hard_silu),
    "Identity": lambda node: [node.inputs[0]],
    "IsInf": _each(_is_infinite, detect_negative=1, detect_positive=1),
    "IsNaN": _each(ops.isnan),
    "LeakyRelu": _each(lambda x, alpha: ops.where(x < 0, alpha * x, x), alpha=0.01),
    "Less": _folded(ops.less),
    "LessOrEqual": _folded(ops.less_equal),
    "Log": _each(ops.log),
    "LogSoftmax": _softmax(ops.log_softmax),
    "MatMul": product,
    "Max": _folded(ops.maximum),
    "Mean": lambda node: combined(lambda *all: sum(all) / len(all), *node.inputs),
    "Min": _folded(ops.minimum),
    "Mish": _each(lambda x: x * ops.tanh(ops.softplus(x))),
    "Mul": _in_its_type(_folded(ops.multiply)),
    "Neg": _each(ops.negative),
    "Not": _each(lambda x: 1 - x),
    "OneHot": _one_hot,
    "Or": _folded(ops.maximum),
    "PRelu": _folded(lambda x, slope: ops.where(x < 0, slope * x, x)),
    "Pow": _in_its_type(_power, has_fraction=True),
    "Reciprocal": _each(ops.reciprocal),
    "ReduceL1": _reduction(lambda x, **options: ops.sum(ops.abs(x), **options)),
    "ReduceL2": _reduction(length),
    "ReduceLogSumExp": _reduction(ops.logsumexp),
    "ReduceMax": _reduction(ops.max),
    "ReduceMean": _reduction(ops.mean),
    "ReduceMin": _reduction(ops.min),
    "ReduceProd": _reduction(ops.prod),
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
    "Sub": _in_its_type(_folded(ops.subtract)),
    "Sum": _folded(ops.add),
    "Swish": _each(_swish, alpha=1.0),
    "Tanh": _each(ops.tanh),
    "ThresholdedRelu": _each(lambda x, alpha: ops.where(x > alpha, x, 0.0), alpha=1.0),
    "Where": lambda node: combined(lambda c, a, b: ops.where(c > 0, a, b), *node.inputs),
    "Xor": _folded(ops.not_equal),
    "com.microsoft.FusedMatMul": turned_product,
    "com.microsoft.QuickGelu": _each(_swish, alpha=1.702),
}
