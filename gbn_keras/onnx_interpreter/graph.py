"""An ONNX file's graph: read whole, and reduced to the path that the images take."""

import graphlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import external_data_helper, helper

from gbn_core.onnx_file import may_hold_weights, session_for
from gbn_keras.onnx_interpreter.values import Untranslatable

Feed = dict[str, np.ndarray]


def read(path: Path) -> onnx.ModelProto:
    """With its functions written out, and with the weights that other files hold."""
    model = onnx.load(path, "protobuf", load_external_data=False)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    # `onnx.load` refuses all links.
    for tensor in filter(external_data_helper.uses_external_data, _tensors(model.graph)):
        place = external_data_helper.ExternalDataInfo(tensor)
        file = path.parent / place.location
        if not file.is_file() or not may_hold_weights(path, file):
            raise Untranslatable(f"its weights in {place.location} are no file in its folder")
        with file.open("rb") as weights:
            weights.seek(place.offset or 0)
            size = file.stat().st_size
            tensor.raw_data = weights.read(min(place.length or size, size))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (each.t for each in node.attribute if each.HasField("t"))
        for body in _bodies(node):
            yield from _tensors(body)


def _read_by(node: onnx.NodeProto) -> set[str]:
    """A branch or a loop reads values without listing them."""
    names = set(node.input)
    for body in _bodies(node):
        names.update((each.name for each in body.output), *map(_read_by, body.node))
    return names - {""}


def _in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """ONNX Runtime takes nodes in any order, and its float16 converter relies on that."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    before = {
        index: sorted(makers[name] for name in _read_by(node) if name in makers)
        for index, node in enumerate(graph.node)
    }
    return [graph.node[index] for index in graphlib.TopologicalSorter(before).static_order()]


def path_of_the_images(
    graph: onnx.GraphProto, images: str, output: str, empty: Collection[str] = ()
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes from the images to the output, and all values that depend on the pixels."""
    flowing, reached = {images}.difference(empty), []
    for node in _in_order(graph):
        read = set(node.input[:1]) if node.op_type == "CastLike" else _read_by(node)
        if node.op_type not in ("Shape", "Size") and flowing & read:
            flowing.update(set(node.output).difference(empty, [""]))
            reached.append(node)
    needed, nodes = {output}, []
    for node in reversed(reached):
        if flowing.intersection(needed, node.output):
            needed.update(_read_by(node))
            nodes.append(node)
    if not nodes:
        raise Untranslatable("its output does not depend on the images")
    return nodes[::-1], flowing


def computed(
    model: onnx.ModelProto, feed: Feed, names: list[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Those values in ONNX Runtime, and the names of their types."""
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session = session_for(model.SerializeToString(), is_optimized=False)
    types = {each.name: each.type for each in (*session.get_inputs(), *session.get_outputs())}
    return dict(zip(names, session.run(names, feed), strict=True)), types


def take_fixed_branches(model: onnx.ModelProto, feed: Feed, output: str) -> None:
    """Replaces each `If` that only the shapes decide, as behind a `squeeze`, with its branch."""
    [images] = feed
    while True:
        nodes, flowing = path_of_the_images(model.graph, images, output)
        fixed = [each for each in nodes if each.op_type == "If" and each.input[0] not in flowing]
        if not fixed:
            return
        conditions, _ = computed(model, feed, sorted({each.input[0] for each in fixed}))
        for node in fixed:
            side = "then_branch" if conditions[node.input[0]].item() else "else_branch"
            branch = helper.get_node_attr_value(node, side)
            model.graph.initializer.extend(branch.initializer)
            model.graph.node.extend(branch.node)
            for inner, outer in zip(branch.output, node.output, strict=True):
                model.graph.node.append(helper.make_node("Identity", [inner.name], [outer]))
            model.graph.node.remove(node)
