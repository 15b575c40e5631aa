"""ONNX's convolutions and pooling, in `keras.ops`."""

from typing import Any

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.onnx_interpreter.rearranging import resampled
from gbn_keras.onnx_interpreter.values import Flow, Node, Operator, Value, require_planar
from gbn_keras.rewriting import quick_convolution, same_padding

Pads = tuple[tuple[int, int], ...]


def _planar(operator: Operator) -> Operator:
    """Lets an operator of images take a line too, as an image of one row."""

    def as_row(value: Value) -> Value:
        return value.reshape((*value.shape[:2], 1, value.shape[2]))

    def on_either(node: Node) -> Flow:
        if len(node.shape) != 3:
            require_planar(node.shape)
            return operator(node)
        [stride], (before, after) = node.attribute("strides", [1]), node.attribute("pads", (0, 0))
        attributes = node.attributes | {"strides": [stride] * 2, "pads": [0, before, 0, after]}
        for name, across in {"kernel_shape": 1, "dilations": 1, "output_padding": 0}.items():
            attributes[name] = [across, *node.attribute(name, [across])]
        inputs = *map(as_row, node.inputs[:2]), *node.inputs[2:]
        shape = (*node.shape[:2], 1, node.shape[2])
        return operator(node.on(*inputs, attributes=attributes, shape=shape)).reshape(node.shape)

    return on_either


def _pads(node: Node, taps: Any, strides: Any) -> Pads:
    """Before and after each spatial axis: what the output's size needs, whatever `ceil_mode` is."""
    sizes, mode, pads = node.inputs[0].shape[2:], node.attribute("auto_pad", "NOTSET"), []
    for axis, size in enumerate(sizes):
        total = max((node.shape[2 + axis] - 1) * strides[axis] + taps[axis] - size, 0)
        before = {"SAME_UPPER": total // 2, "SAME_LOWER": total - total // 2}.get(
            mode, node.attribute("pads", [0] * len(sizes))[axis]
        )
        pads.append((before, max(total - before, 0)))
    return tuple(pads)


def _padded(node: Node, taps: Any, strides: Any, value: float = 0.0) -> tuple[Tensor, str]:
    """The image, and the padding that is left to the operation."""
    x, pads = node.inputs[0].image(), _pads(node, taps, strides)
    if not np.any(pads):
        return x, "valid"
    if pads == tuple(map(same_padding, x.shape[1:3], taps, strides)):
        return x, "same"
    return ops.pad(x, [(0, 0), *pads, (0, 0)], constant_values=value), "valid"


def _kernels(node: Node, groups: int) -> list[Tensor]:
    """One for each group, in Keras's order, and with zeros in the gaps of a dilation."""

    def spread() -> list[Tensor]:
        kernel, gaps = node.constant(1).transpose(2, 3, 1, 0), node.attribute("dilations", (1, 1))
        taps = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape, gaps, strict=False)]
        wide = np.zeros((*taps, *kernel.shape[2:]), "float32")
        wide[:: gaps[0], :: gaps[1]] = kernel
        return list(map(ops.convert_to_tensor, np.split(wide, groups, axis=-1)))

    return node.once("kernels", spread)


def _by_groups(function: Any, x: Tensor, kernels: list[Tensor], *options: Any) -> Tensor:
    if len(kernels) == 1:
        return function(x, kernels[0], *options)
    pairs = zip(ops.split(x, len(kernels), axis=-1), kernels, strict=True)
    return ops.concatenate([function(*pair, *options) for pair in pairs], axis=-1)


def _with_bias(node: Node, result: Tensor) -> Flow:
    if (bias := node.constant(2)) is not None:
        result = backend.add_bias(result, ops.convert_to_tensor(bias.astype("float32")))
    return Flow(result, node.shape, True)


@_planar
def convolution(node: Node) -> Flow:
    groups, strides = node.attribute("group", 1), tuple(node.attribute("strides", (1, 1)))
    is_depthwise = groups > 1 and node.constant(1).shape[1] == 1 and strides[0] == strides[1]
    kernels = _kernels(node, 1 if is_depthwise else groups)
    taps = tuple(kernels[0].shape[:2])
    x, padding = _padded(node, taps, strides)
    if is_depthwise:
        kernel = ops.reshape(kernels[0], (*taps, groups, -1))
        return _with_bias(node, ops.depthwise_conv(x, kernel, strides, padding))
    return _with_bias(node, _by_groups(quick_convolution, x, kernels, strides, padding))


@_planar
def _transposed_convolution(node: Node) -> Flow:
    x, kernels = node.inputs[0].image(), _kernels(node, node.attribute("group", 1))
    strides, mode = tuple(node.attribute("strides", (1, 1))), node.attribute("auto_pad", "NOTSET")
    whole = _by_groups(ops.conv_transpose, x, kernels, strides, "valid")
    window, margins = [], []
    for axis, size in enumerate(node.shape[2:]):
        before = node.attribute("pads", (0, 0))[axis]
        if mode.startswith("SAME") or "output_shape" in node.attributes:
            reach = (x.shape[1 + axis] - 1) * strides[axis] + kernels[0].shape[axis]
            total = max(reach + node.attribute("output_padding", (0, 0))[axis] - size, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        window.append(slice(before, before + size))
        margins.append((0, max(before + size - whole.shape[1 + axis], 0)))
    return _with_bias(node, ops.pad(whole, [(0, 0), *margins, (0, 0)])[:, *window])


def _window(node: Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The taps and strides of a pooling."""
    node.refuse("dilations", max(node.attribute("dilations", [1])) > 1)
    return tuple(node.attribute("kernel_shape")), tuple(node.attribute("strides", (1, 1)))


@_planar
def max_pool(node: Node) -> Flow:
    taps, strides = _window(node)
    x, padding = _padded(node, taps, strides, value=-3e38)
    return Flow(ops.max_pool(x, taps, strides, padding), node.shape, True)


def average_pool(node: Node) -> Flow:
    taps, strides = _window(node)
    if len(taps) != 2 or np.any(_pads(node, taps, strides)):
        # ONNX Runtime's own forms of it come here too.
        plain = {
            k: v for k, v in node.attributes.items() if k not in ("channels_last", "dilations")
        }
        return resampled(node.on(node.inputs[0], operator="AveragePool", attributes=plain))
    pooled = ops.average_pool(node.inputs[0].image(), taps, strides, "valid")
    return Flow(pooled, node.shape, True)


def channels_last(operator: Operator, default: bool = False) -> Operator:
    """Lets an operator follow ONNX Runtime's attribute of that name."""

    def in_either_order(node: Node) -> Flow:
        if not node.attribute("channels_last", default):
            return operator(node)
        last = len(node.shape) - 1
        first = [0, last, *range(1, last)]
        x, shape = node.inputs[0].transpose(first), tuple(node.shape[axis] for axis in first)
        result = operator(node.on(x, *node.inputs[1:], shape=shape))
        return result.transpose([0, *range(2, last + 1), 1])

    return in_either_order


OPERATORS: dict[str, Operator] = {
    "AveragePool": average_pool,
    "Conv": convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": max_pool,
    "com.microsoft.NhwcMaxPool": channels_last(max_pool, default=True),
}
