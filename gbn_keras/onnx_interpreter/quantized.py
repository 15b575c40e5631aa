"""Quantised operators. They round as the file does, and their gradient is that without rounding."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.onnx_interpreter import arithmetic, attention, rearranging, spatial
from gbn_keras.onnx_interpreter.values import Flow, Node, Operator, Value, along, combined


def rounded(values: Tensor) -> Tensor:
    with keras.name_scope(backend.ESTIMATED):
        return values + ops.stop_gradient(ops.round(values) - values)


def real(levels: Value, scale: Any, zero: Any = None) -> Any:
    """The numbers that the levels stand for."""
    return combined(lambda x, a, b: (x - b) * a, levels, scale, 0 if zero is None else zero)


def _levels(x: Flow, zero: Any, dtype: Any) -> Flow:
    """From numbers in units of one level."""
    lowest, highest = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    # A quantiser drops a ReLU that its lower bound can do. Only that bound is one to soften.
    is_relu = not isinstance(zero, Flow) and np.all(zero == lowest)

    def bounded(x: Tensor, zero: Tensor) -> Tensor:
        steps = rounded(x)
        levels = (ops.maximum(steps, 0.0) if is_relu else steps) + zero
        return ops.where(levels > highest, highest, ops.where(levels < lowest, lowest, levels))

    return combined(bounded, x, zero)


def _quantized(node: Node, x: Flow, scale: Any, zero: Any) -> Flow:
    return _levels(combined(ops.divide, x, scale), 0 if zero is None else zero, node.dtypes[1])


def _factors(node: Node) -> list[Any]:
    node.refuse("blocks", node.attribute("block_size"))
    axis, rank = node.attribute("axis", 1), len(node.shape)
    return [along(node.input(index, 0), axis, rank) for index in (1, 2)]


def _dynamic(node: Node) -> list[Flow]:
    """The levels, with the scale and the zero point that the values' own range gives."""
    x: Flow = node.inputs[0]
    values = ops.reshape(x.tensor, (-1, math.prod(x.shape)))
    with keras.name_scope(backend.ESTIMATED):
        low, high = (ops.stop_gradient(f(values, axis=1, initial=0)) for f in (ops.min, ops.max))
    step = ops.where(high > low, (high - low) / 255, 1.0)
    scale, zero = Flow(step, ()), Flow(rounded(-low / step), ())
    return [_levels(combined(ops.divide, x, scale), zero, "uint8"), scale, zero]


def _on_whole_numbers(node: Node, operator: Operator, *inputs: Any) -> Flow:
    """Float32 holds such sums exactly, so the translation goes on to round as the file does."""
    x, x_zero, weights, zero, *rest = inputs
    if operator is spatial.convolution or node.attribute("transB"):
        zero = along(0 if zero is None else zero, 0, len(weights.shape))
    return operator(node.on(real(x, 1, x_zero), real(weights, 1, zero), *rest))


def _integer(operator: Operator) -> Operator:
    return lambda node: _on_whole_numbers(node, operator, *map(node.input, (0, 2, 1, 3)))


def _convolution(node: Node) -> Flow:
    sums = _on_whole_numbers(node, spatial.convolution, *map(node.input, (0, 2, 3, 5, 8)))
    factor = along(node.constant(1) * node.constant(4) / node.constant(6), 1, len(node.shape))
    return _levels(combined(ops.multiply, sums, factor), node.constant(7), node.dtypes[1])


def _product(node: Node) -> Flow:
    sums = _on_whole_numbers(node, arithmetic.product, *map(node.input, (0, 2, 3, 5)))
    factor = node.constant(1) * node.constant(4) / node.constant(6)
    return _levels(combined(ops.multiply, sums, factor), node.constant(7), node.dtypes[1])


def _gemm(node: Node) -> Flow:
    """Its bias is in the units of the sums. Without a scale for its output, that is float."""
    unscaled = node.on(attributes=node.attributes | {"alpha": 1.0})
    sums = _on_whole_numbers(unscaled, arithmetic.gemm, *map(node.input, (0, 2, 3, 5, 6)))
    x = real(sums, node.attribute("alpha", 1.0) * node.constant(1) * node.constant(4))
    return x if node.input(7) is None else _quantized(node, x, node.input(7), node.input(8))


def _product_as_floats(node: Node) -> Flow:
    sums = _on_whole_numbers(node, arithmetic.product, *map(node.input, (0, 4, 1, 5)))
    factors = *node.inputs[2:4], node.input(6, 0)
    return combined(lambda x, a, b, bias: x * (a * b) + bias, sums, *factors)


def _dynamic_product(node: Node) -> Flow:
    x, scale, zero = _dynamic(node)
    weights, its_scale, its_zero, bias = map(node.input, range(1, 5))
    return _product_as_floats(node.on(x, weights, scale, its_scale, zero, its_zero, bias))


def _packed_product(node: Node) -> Flow:
    """For weights of a few bits. ONNX Runtime unpacks them, as their product with the identity."""
    width = node.attribute("K")

    def unpacked() -> tuple[np.ndarray, np.ndarray]:
        rows, exact = np.eye(width + 1, width), dict(node.attributes)
        exact.pop("accuracy_level", None)
        [found] = rearranging.alone(node.on(rows, *node.inputs[1:], attributes=exact))(rows)
        return found[:-1] - found[-1], found[-1]

    weights, bias = node.once("unpacked", unpacked)
    return combined(ops.add, arithmetic.product(node.on(node.inputs[0], weights)), bias)


def _attention(node: Node) -> Flow:
    x, weights = real(*map(node.input, (0, 3, 6))), real(*map(node.input, (1, 4, 7)))
    return attention.self_attention(node.on(x, weights, *map(node.input, (2, 5, 8))))


def _between_levels(operator: Operator, count: int = 1, plain: int = 0) -> Operator:
    """After `plain` inputs, it has `count` with a scale and a zero point, and then the output's."""

    def on_levels(node: Node) -> Flow:
        end = plain + 3 * count
        reals = [real(*node.inputs[start : start + 3]) for start in range(plain, end, 3)]
        floats = (np.dtype("float32"),) * 2
        result = operator(node.on(*node.inputs[:plain], *reals, dtypes=floats))
        return _quantized(node, result, node.input(end), node.input(end + 1))

    return on_levels


def _concatenation(node: Node) -> Flow:
    operator = _between_levels(rearranging.concatenated, count=len(node.inputs) // 3)
    return operator(node.on(*node.inputs[2:], *node.inputs[:2]))


_PLAIN = arithmetic.OPERATORS
_IN_BOTH_DOMAINS: dict[str, Operator] = {
    "DequantizeLinear": lambda node: real(node.inputs[0], *_factors(node)),
    "QLinearConv": spatial.channels_last(_convolution),
    "QuantizeLinear": lambda node: _quantized(node, node.inputs[0], *_factors(node)),
}
# These round, or may, although they take and give floats.
ROUNDING_WITHIN: dict[str, Operator] = {
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_product,
    "com.microsoft.MatMulBnb4": _packed_product,
    "com.microsoft.MatMulNBits": _packed_product,
}
_OF_ONNX_RUNTIME: dict[str, Operator] = {
    "MatMulIntegerToFloat": _product_as_floats,
    "QAttention": _attention,
    "QGemm": _gemm,
    "QLinearAdd": _between_levels(_PLAIN["Add"], count=2),
    "QLinearAveragePool": spatial.channels_last(_between_levels(spatial.average_pool)),
    "QLinearConcat": _concatenation,
    "QLinearGlobalAveragePool": spatial.channels_last(_between_levels(_PLAIN["GlobalAveragePool"])),
    "QLinearLeakyRelu": _between_levels(_PLAIN["LeakyRelu"]),
    "QLinearMul": _between_levels(_PLAIN["Mul"], count=2),
    "QLinearSigmoid": _between_levels(_PLAIN["Sigmoid"]),
    "QLinearSoftmax": _between_levels(_PLAIN["Softmax"]),
    "QLinearWhere": _between_levels(_PLAIN["Where"], count=2, plain=1),
}
OPERATORS: dict[str, Operator] = {
    "ConvInteger": _integer(spatial.convolution),
    "DynamicQuantizeLinear": _dynamic,
    "MatMulInteger": _integer(arithmetic.product),
    "QLinearMatMul": _product,
    **_IN_BOTH_DOMAINS,
    **ROUNDING_WITHIN,
    **{f"com.microsoft.{k}": v for k, v in (_IN_BOTH_DOMAINS | _OF_ONNX_RUNTIME).items()},
}
