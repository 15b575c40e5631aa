"""ONNX's convolutions, pooling and rearrangements, in `keras.ops`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from keras import ops
from onnx import helper, numpy_helper

from gbn_core.onnx_file import session_for
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.onnx_interpreter.values import Flow, Node, require_planar
from gbn_keras.rewriting import quick_convolution, same_padding

Pads = tuple[tuple[int, int], ...]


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


def _convolution(node: Node) -> Flow:
    require_planar(node.shape)
    kernel, groups = node.constant(1).transpose(2, 3, 1, 0), node.attribute("group", 1)
    strides, gaps = (tuple(node.attribute(name, (1, 1))) for name in ("strides", "dilations"))
    taps = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape, gaps, strict=False)]
    spread = np.zeros((*taps, *kernel.shape[2:]), "float32")
    spread[:: gaps[0], :: gaps[1]] = kernel
    x, padding = _padded(node, taps, strides)
    if groups > 1 and kernel.shape[2] == 1 and strides[0] == strides[1]:
        result = ops.depthwise_conv(x, spread.reshape(*taps, groups, -1), strides, padding)
    else:
        parts = [x] if groups == 1 else ops.split(x, groups, axis=-1)
        results = [
            quick_convolution(part, ops.convert_to_tensor(own), strides, padding)
            for part, own in zip(parts, np.split(spread, groups, axis=-1), strict=True)
        ]
        result = results[0] if groups == 1 else ops.concatenate(results, axis=-1)
    if (bias := node.constant(2)) is not None:
        result = backend.add_bias(result, ops.convert_to_tensor(bias))
    return Flow(result, node.shape, True)


def _transposed_convolution(node: Node) -> Flow:
    require_planar(node.shape)
    kernel, strides = node.constant(1).transpose(2, 3, 1, 0), node.attribute("strides", (1, 1))
    whole = ops.conv_transpose(node.inputs[0].image(), kernel, tuple(strides), "valid")
    (top, left), (height, width) = node.attribute("pads", (0, 0))[:2], node.shape[2:]
    result = ops.pad(whole, [(0, 0), (0, strides[0]), (0, strides[1]), (0, 0)])
    result = result[:, top : top + height, left : left + width]
    return Flow(result + node.constant(2, default=0.0), node.shape, True)


def _max_pool(node: Node) -> Flow:
    require_planar(node.shape)
    taps, strides = node.attribute("kernel_shape"), node.attribute("strides", (1, 1))
    x, padding = _padded(node, taps, strides, value=-3e38)
    return Flow(ops.max_pool(x, tuple(taps), tuple(strides), padding), node.shape, True)


def _alone(node: Node, dtype: str) -> Callable[[np.ndarray], list[np.ndarray]]:
    """The node in ONNX Runtime, as a function of its first input."""
    names = [f"input{index}" if name else "" for index, name in enumerate(node.proto.input)]
    proto = helper.make_node(node.proto.op_type, names, node.proto.output)
    proto.attribute.extend(node.proto.attribute)
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [proto],
        "alone",
        [helper.make_tensor_value_info(names[0], kind, node.inputs[0].shape)],
        list(map(helper.make_empty_tensor_value_info, proto.output)),
        [
            numpy_helper.from_array(node.constant(index), name)
            for index, name in enumerate(names)
            if index and name
        ],
    )
    opsets = [helper.make_opsetid("", node.opset)]
    version = max(onnx.helper.find_min_ir_version_for(opsets), 4)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=version)
    session = session_for(model.SerializeToString())
    return lambda inputs: session.run(None, {names[0]: inputs.astype(dtype)})


def _rearranged(node: Node) -> list[Flow]:
    """For an operator that only moves values: run on their places, it tells where each goes."""
    x: Flow = node.inputs[0]
    count = math.prod(x.shape)
    results = []
    for places in _alone(node, "float64")(np.arange(count).reshape(x.shape)):
        taken = ops.take(x.stacked((count,)), places.ravel().astype("int32"), axis=1)
        results.append(Flow(ops.reshape(taken, (-1, *places.shape)), places.shape))
    return results


def _resampled(node: Node) -> Flow:
    """For an operator that is one matrix along the rows, and another along the columns."""
    x: Flow = node.inputs[0]
    run, result = _alone(node, "float32"), x.stacked()
    level = run(np.ones(x.shape))[0]
    # Zero padding dims the edges, so each matrix is read where the other one is brightest.
    brightest = np.unravel_index(level.argmax(), level.shape)
    for axis, size in enumerate(x.shape):
        line: Any = (*brightest[:axis], slice(None), *brightest[axis + 1 :])
        if size == node.shape[axis] and axis < 2 and node.proto.op_type != "Pad":
            continue
        shape = [-1 if each == axis else 1 for each in range(len(x.shape))]
        stripes = (np.broadcast_to(row.reshape(shape), x.shape) for row in np.eye(size))
        matrix = np.stack([run(stripe)[0][line] for stripe in stripes]) / level.max()
        if matrix.shape != (size, size) or not np.array_equal(matrix, np.eye(size)):
            moved = ops.matmul(ops.moveaxis(result, axis + 1, -1), matrix.astype("float32"))
            result = ops.moveaxis(moved, -1, axis + 1)
    return node.flow(result * level.max())


def _average_pool(node: Node) -> Flow:
    taps, strides = node.attribute("kernel_shape"), node.attribute("strides", (1, 1))
    if len(taps) != 2 or np.any(_pads(node, taps, strides)):
        return _resampled(node)
    pooled = ops.average_pool(node.inputs[0].image(), tuple(taps), tuple(strides), "valid")
    return Flow(pooled, node.shape, True)


def _pad(node: Node) -> Flow:
    x: Flow = node.inputs[0]
    pads = np.reshape(node.constant(1, "pads"), (2, -1)).T.tolist()
    if (
        node.attribute("mode", "constant") != "constant"
        or np.min(pads) < 0
        or len(pads) != len(x.shape)
    ):
        return _resampled(node)
    value = np.float32(node.constant(2, "value", 0.0)).item()
    if x.is_image and pads[0] == [0, 0]:
        pads = [pads[axis] for axis in (0, 2, 3, 1)]
        return Flow(ops.pad(x.tensor, pads, constant_values=value), node.shape, True)
    return node.flow(ops.pad(x.stacked(), [[0, 0], *pads], constant_values=value))


def _transpose(node: Node) -> Flow:
    x: Flow = node.inputs[0]
    order = list(node.attribute("perm", range(len(x.shape))[::-1]))
    if x.is_image and order == [0, 2, 3, 1]:
        return node.flow(x.tensor)
    if order == [0, 3, 1, 2]:
        return Flow(ops.reshape(x.stacked(), (-1, *x.shape[1:])), node.shape, True)
    return node.flow(ops.transpose(x.stacked(), [0, *(axis + 1 for axis in order)]))


def _concatenate(node: Node) -> Flow:
    axis = node.attribute("axis") % len(node.shape)
    if axis == 1 and all(isinstance(each, Flow) and each.is_image for each in node.inputs):
        return Flow(ops.concatenate([each.tensor for each in node.inputs], -1), node.shape, True)
    flow = next(each for each in node.inputs if isinstance(each, Flow))
    zero = ops.zeros_like(flow.stacked()[(slice(None), *[slice(1)] * len(node.shape))])
    parts = [
        each.stacked() if isinstance(each, Flow) else zero + each[None].astype("float32")
        for each in node.inputs
    ]
    return node.flow(ops.concatenate(parts, axis=axis + 1))


def _reshape(node: Node) -> Flow:
    return Flow(node.inputs[0].stacked(node.shape), node.shape)


OPERATORS: dict[str, Callable[[Node], Any]] = {
    "AveragePool": _average_pool,
    "Concat": _concatenate,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _max_pool,
    "Pad": _pad,
    "Transpose": _transpose,
    **dict.fromkeys(("Resize", "Upsample"), _resampled),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(
        ("DepthToSpace", "Expand", "Gather", "Slice", "SpaceToDepth", "Split", "Tile"), _rearranged
    ),
}
