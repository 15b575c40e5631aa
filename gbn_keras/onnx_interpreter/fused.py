"""What ONNX Runtime's optimiser writes: fused activations, and channels in blocks (NCHWc)."""

import functools
from typing import Any

import numpy as np
from keras import ops

from gbn_keras.onnx_interpreter import arithmetic, spatial
from gbn_keras.onnx_interpreter.rearranging import alone, resampled
from gbn_keras.onnx_interpreter.values import Flow, Node, Operator, combined


def _activated(node: Node, x: Flow, options: dict[str, Any]) -> Flow:
    if not (name := node.attribute("activation")):
        return x
    node.refuse(f"the activation {name}", name not in arithmetic.OPERATORS)
    return arithmetic.OPERATORS[name](node.on(x, attributes=options))


def _convolution(node: Node) -> Flow:
    x = spatial.convolution(node.on(*node.inputs[:3]))
    if (residual := node.input(3)) is not None:
        x = combined(ops.add, x, residual)
    names = ("min", "max") if node.attribute("activation") == "Clip" else ("alpha", "beta")
    options = zip(names, node.attribute("activation_params", ()), strict=False)
    return _activated(node, x, dict(options))


def _gemm(node: Node) -> Flow:
    own = {name: value for name, value in node.attributes.items() if "activation_" in name}
    options = {name.removeprefix("activation_"): value for name, value in own.items()}
    return _activated(node, arithmetic.gemm(node), options)


def _gelu(is_approximate: bool) -> Operator:
    return lambda node: combined(
        lambda x, bias: ops.gelu(x + bias, is_approximate), node.inputs[0], node.input(1, 0)
    )


@functools.cache
def _block() -> int:
    """The channels in a block, which depend on the CPU. ONNX Runtime fills the last one up."""
    few = np.zeros((1, 4, 1, 1))
    return alone(Node("com.microsoft.nchwc.ReorderInput", [few]))(few)[0].shape[1]


def _unblocked(x: Flow) -> Flow:
    """Its shape says channels first, but its values lie as `(blocks, height, width, block)`."""
    _, channels, height, width = x.shape
    blocks = ops.reshape(x.stacked(), (-1, channels // _block(), height * width, _block()))
    image = ops.reshape(ops.swapaxes(blocks, 1, 2), (-1, height, width, channels))
    return Flow(image, x.shape, True)


def _blocked(x: Flow) -> Flow:
    _, channels, height, width = x.shape
    blocks = ops.reshape(x.image(), (-1, height * width, channels // _block(), _block()))
    return Flow(ops.reshape(ops.swapaxes(blocks, 1, 2), (-1, *x.shape)), x.shape)


def _in_blocks(operator: Operator) -> Operator:
    return lambda node: _blocked(operator(node.on(_unblocked(node.inputs[0]))))


def _into_blocks(node: Node) -> Flow:
    x = node.inputs[0]
    x = x.transpose([0, 3, 1, 2]) if node.attribute("channels_last") else x
    filled = ops.pad(x.image(), [(0, 0), (0, 0), (0, 0), (0, node.shape[1] - x.shape[1])])
    return _blocked(Flow(filled, node.shape, True))


def _out_of_blocks(node: Node) -> Flow:
    image = _unblocked(node.inputs[0]).tensor[..., : node.attribute("channels")]
    return node.flow(image) if node.attribute("channels_last") else Flow(image, node.shape, True)


def _blocked_convolution(node: Node) -> Flow:
    x, kernel, residual = node.inputs[0], node.constant(1), node.input(3)
    outputs, inputs, *taps = kernel.shape
    # Fewer input channels than a block holds are not in blocks, unless each is a group.
    inner = _block() if inputs >= _block() else 1
    if inner > 1 or node.attribute("group", 1) > 1:
        x = _unblocked(x)
    stored = kernel.reshape(outputs // _block(), inputs // inner, *taps, inner, _block())
    plain = stored.transpose(0, 5, 1, 4, 2, 3).reshape(kernel.shape)
    residual = None if residual is None else _unblocked(residual)
    return _blocked(_convolution(node.on(x, plain, node.input(2), residual)))


def _upsample(node: Node) -> Flow:
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    attributes |= node.attributes
    inputs = node.inputs[0], None, np.array(attributes.pop("scales"), "float32")
    return resampled(node.on(*inputs, operator="Resize", attributes=attributes, opset=13))


_IN_BLOCKS: dict[str, Operator] = {
    "AveragePool": _in_blocks(spatial.average_pool),
    "Conv": _blocked_convolution,
    "GlobalAveragePool": _in_blocks(arithmetic.OPERATORS["GlobalAveragePool"]),
    "GlobalMaxPool": _in_blocks(arithmetic.OPERATORS["GlobalMaxPool"]),
    "MaxPool": _in_blocks(spatial.max_pool),
    "ReorderInput": _into_blocks,
    "ReorderOutput": _out_of_blocks,
    "Upsample": _in_blocks(_upsample),
}
OPERATORS: dict[str, Operator] = {
    "com.microsoft.BiasGelu": _gelu(is_approximate=False),
    "com.microsoft.FastGelu": _gelu(is_approximate=True),
    "com.microsoft.FusedConv": _convolution,
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.Gelu": _gelu(is_approximate=False),
    **{f"com.microsoft.nchwc.{name}": operator for name, operator in _IN_BLOCKS.items()},
}
