"""ONNX's operators that move or resample values. ONNX Runtime shows where each value goes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from onnx import helper, numpy_helper

from gbn_core.onnx_file import session_for
from gbn_keras.onnx_interpreter.values import Flow, Node, Operator, Shape, Value, combined


def alone(node: Node, dtype: str = "float32") -> Callable[[np.ndarray], list[Any]]:
    """The node in ONNX Runtime, as a function of its first input."""
    names = ["" if each is None else f"input{index}" for index, each in enumerate(node.inputs)]
    outputs = [f"output{index}" for index in range(node.num_outputs)]
    domain, _, operator = node.operator.rpartition(".")
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [helper.make_node(operator, names, outputs, domain=domain, **node.attributes)],
        "alone",
        [helper.make_tensor_value_info(names[0], kind, node.inputs[0].shape)],
        list(map(helper.make_empty_tensor_value_info, outputs)),
        [
            numpy_helper.from_array(node.constant(index), name)
            for index, name in enumerate(names)
            if index and name
        ],
    )
    opsets = [helper.make_opsetid(*each) for each in {domain: 1, "": node.opset}.items()]
    version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=version)
    session = session_for(model.SerializeToString(), is_optimized=False)
    return lambda inputs: session.run(None, {names[0]: inputs.astype(dtype)})


def _places(shape: Shape, first: int = 0) -> np.ndarray:
    return np.arange(first, first + math.prod(shape), dtype="float64").reshape(shape)


def _picker(shape: Shape, places: Any) -> Callable[[Flow], Any]:
    """Takes the values at those places: as a slice if they are one, since that is far quicker."""
    if isinstance(places, list):
        parts = [_picker(shape, each) for each in places]
        return lambda x: [part(x) for part in parts]
    if not places.size:
        return lambda x: np.zeros(places.shape, "float32")
    flat, found = places.ravel().astype("int32"), places.shape
    used = [np.flatnonzero(np.bincount(each)) for each in np.unravel_index(flat, shape or (1,))]
    box = [slice(int(e[0]), int(e[-1]) + 1, int(np.diff(e).min(initial=e[-1] + 1))) for e in used]
    if shape and np.array_equal(_places(shape)[tuple(box)].ravel(), flat):
        return lambda x: Flow(ops.reshape(x.stacked()[:, *box], (-1, *found)), found)
    count = math.prod(shape)
    return lambda x: Flow(
        ops.reshape(ops.take(x.stacked((count,)), flat, axis=1), (-1, *found)), found
    )


def _rearranged(node: Node) -> list[Any]:
    """For an operator that only moves values: run on their places, it tells where each goes."""
    x: Flow = node.inputs[0]
    pick = node.once("places", lambda: _picker(x.shape, alone(node, "float64")(_places(x.shape))))
    return pick(x)


def _scattered(node: Node) -> list[Flow]:
    """What an assignment to a slice becomes."""
    node.refuse("a reduction", node.attribute("reduction", "none") != "none")
    data, updates = node.inputs[0], node.inputs[2]
    sizes = [math.prod(each.shape) for each in (data, updates)]
    parts = data.reshape((sizes[0],)), updates.reshape((sizes[1],))
    both = concatenated(node.on(*parts, shape=(sum(sizes),), attributes={"axis": 0}))
    probe = node.on(data, node.constant(1), _places(updates.shape, sizes[0]))
    return node.once(
        "places", lambda: _picker(both.shape, alone(probe, "float64")(_places(data.shape)))
    )(both)


def _matrices(node: Node) -> tuple[dict[int, np.ndarray], float]:
    """What a resampling does along each axis that it changes, and the factor that is left over."""
    run, shape = alone(node), node.inputs[0].shape
    level, matrices = run(np.ones(shape))[0], {}
    # Zero padding dims the edges, so each matrix is read where the other one is brightest.
    brightest = np.unravel_index(level.argmax(), level.shape)
    for axis, size in enumerate(shape):
        line: Any = (*brightest[:axis], slice(None), *brightest[axis + 1 :])
        if size == node.shape[axis] and axis < min(2, len(shape) - 2) and node.operator != "Pad":
            continue
        across = [-1 if each == axis else 1 for each in range(len(shape))]
        stripes = (np.broadcast_to(row.reshape(across), shape) for row in np.eye(size))
        matrix = np.stack([run(stripe)[0][line] for stripe in stripes]) / level.max()
        if matrix.shape != (size, size) or not np.array_equal(matrix, np.eye(size)):
            matrices[axis] = matrix.astype("float32")
    return matrices, float(level.max())


def resampled(node: Node) -> Flow:
    """For an operator that is one matrix along the rows, and another along the columns."""
    node.refuse("an extrapolation value", node.attribute("extrapolation_value"))
    matrices, factor = node.once("matrices", lambda: _matrices(node))
    result = node.inputs[0].stacked()
    for axis, matrix in matrices.items():
        result = ops.moveaxis(ops.matmul(ops.moveaxis(result, axis + 1, -1), matrix), -1, axis + 1)
    return node.flow(result * factor)


def _pad(node: Node) -> Flow:
    x: Flow = node.inputs[0]
    if node.attribute("mode", "constant") != "constant":
        return resampled(node.on(*(None if i == 2 else e for i, e in enumerate(node.inputs))))
    pads = np.zeros((len(x.shape), 2), int)
    pads[node.constant(3, default=slice(None))] = np.reshape(node.constant(1, "pads"), (2, -1)).T
    margins, value = np.maximum(pads, 0).tolist(), np.float32(node.constant(2, "value", 0)).item()
    if x.is_image and margins[0] == [0, 0] and pads.min() >= 0:
        margins = [margins[axis] for axis in (0, 2, 3, 1)]
        return Flow(ops.pad(x.tensor, margins, constant_values=value), node.shape, True)
    padded = ops.pad(x.stacked(), [[0, 0], *margins], constant_values=value)
    cuts = zip(np.maximum(-pads[:, 0], 0).tolist(), node.shape, strict=True)
    return node.flow(padded[:, *(slice(cut, cut + size) for cut, size in cuts)])


def concatenated(node: Node) -> Flow:
    axis = node.attribute("axis") % len(node.shape)
    if axis == 1 and all(isinstance(each, Flow) and each.is_image for each in node.inputs):
        return Flow(ops.concatenate([each.tensor for each in node.inputs], -1), node.shape, True)
    flow = next(each for each in node.inputs if isinstance(each, Flow))
    zero = ops.zeros_like(flow.stacked()[:, *[slice(1)] * len(node.shape)])
    parts = [
        each.stacked() if isinstance(each, Flow) else zero + each[None].astype("float32")
        for each in node.inputs
        if math.prod(each.shape)
    ]
    return node.flow(ops.concatenate(parts, axis=axis + 1))


def _transpose(node: Node) -> Value:
    return node.inputs[0].transpose(node.attribute("perm", range(len(node.shape))[::-1]))


OPERATORS: dict[str, Operator] = {
    "Concat": concatenated,
    "Expand": lambda node: combined(ops.add, node.inputs[0], np.zeros(node.shape)),
    "Pad": _pad,
    "ScatterND": _scattered,
    "SequenceAt": lambda node: node.inputs[0][node.constant(1).item()],
    "Transpose": _transpose,
    **dict.fromkeys(("Resize", "Upsample"), resampled),
    **dict.fromkeys(
        ("Flatten", "Reshape", "Squeeze", "Unsqueeze"),
        lambda node: node.inputs[0].reshape(node.shape),
    ),
    **dict.fromkeys(
        (
            "DepthToSpace", "Gather", "GatherElements", "GatherND", "Slice", "SpaceToDepth",
            "Split", "SplitToSequence", "Tile",
        ),
        _rearranged,
    ),
}  # fmt: skip
