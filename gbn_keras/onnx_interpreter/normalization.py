"""ONNX's normalizations, in `keras.ops`."""

import math
from typing import Any

import numpy as np
from keras import ops

from gbn_keras.onnx_interpreter.arithmetic import length
from gbn_keras.onnx_interpreter.values import Flow, Node, Operator, along, combined


def _affine(x: Flow, scale: Any, shift: Any) -> Flow:
    return combined(lambda x, a, b: x * a + b, x, scale, shift)


def _batch(node: Node) -> Flow:
    node.refuse("training mode", node.attribute("training_mode") or node.num_outputs > 1)
    gamma, beta, mean, variance = (
        along(node.constant(index), 1, len(node.shape)) for index in range(1, 5)
    )
    scale = gamma / np.sqrt(variance + node.attribute("epsilon", 1e-5))
    return _affine(node.inputs[0], scale, beta - mean * scale)


def _standardized(x: Flow, first_axis: int, epsilon: float, centres: bool = True) -> Flow:
    values, rank = x.stacked(), len(x.shape)
    axes = tuple(range(1 + first_axis % rank, 1 + rank))
    centred = values - ops.mean(values, axes, keepdims=True) if centres else values
    variance = ops.mean(ops.square(centred), axes, keepdims=True)
    return Flow(centred * ops.rsqrt(variance + epsilon), x.shape)


def _group(node: Node) -> Flow:
    """Instance normalization has a group for each channel."""
    batch, channels = node.shape[:2]
    groups = node.attribute("num_groups", channels)
    grouped = node.inputs[0].reshape((batch, groups, math.prod(node.shape[1:]) // groups))
    unit = _standardized(grouped, 2, node.attribute("epsilon", 1e-5)).reshape(node.shape)
    # Before opset 21, the factors were those of whole groups.
    factors = (np.repeat(each, channels // len(each)) for each in map(node.constant, (1, 2)))
    return _affine(unit, *(along(each, 1, len(node.shape)) for each in factors))


def _layer(centres: bool) -> Operator:
    def operator(node: Node) -> Flow:
        options = node.attribute("axis", -1), node.attribute("epsilon", 1e-5), centres
        return _affine(_standardized(node.inputs[0], *options), node.inputs[1], node.input(2, 0))

    return operator


def _layer_of_a_sum(centres: bool) -> Operator:
    """Its fourth output is the sum, for the next residual connection."""

    def operator(node: Node) -> list[Flow | None]:
        beta, bias = (node.input(3, 0), node.input(4, 0)) if centres else (0, node.input(3, 0))
        total = combined(lambda *all: sum(all), *node.inputs[:2], bias)
        unit = _standardized(total, -1, node.attribute("epsilon", 1e-12), centres)
        return [_affine(unit, node.inputs[2], beta), None, None, total]

    return operator


def _local_response(node: Node) -> Flow:
    size, channels = node.attribute("size"), np.arange(node.shape[1])
    offsets = channels[:, None] - channels
    window = ((offsets >= -((size - 1) // 2)) & (offsets <= size // 2)).astype("float32")
    x = node.inputs[0].image()
    sums = ops.matmul(ops.square(x), window * node.attribute("alpha", 1e-4) / size)
    divisor = ops.power(node.attribute("bias", 1.0) + sums, node.attribute("beta", 0.75))
    return Flow(x / divisor, node.shape, True)


def _unit_length(node: Node) -> Flow:
    x, axis = node.inputs[0].stacked(), node.attribute("axis", -1) % len(node.shape) + 1
    if node.attribute("p", 2) == 2:
        return node.flow(x / length(x, axis=axis, keepdims=True))
    return node.flow(x / (ops.sum(ops.abs(x), axis, keepdims=True) + 1e-30))


OPERATORS: dict[str, Operator] = {
    "BatchNormalization": _batch,
    "GroupNormalization": _group,
    "InstanceNormalization": _group,
    "LRN": _local_response,
    "LayerNormalization": _layer(centres=True),
    "LpNormalization": _unit_length,
    "RMSNormalization": _layer(centres=False),
    "SimplifiedLayerNormalization": _layer(centres=False),
    "com.microsoft.SkipLayerNormalization": _layer_of_a_sum(centres=True),
    "com.microsoft.SkipSimplifiedLayerNormalization": _layer_of_a_sum(centres=False),
}
