"""An ONNX graph as `keras.ops`, which gives it gradients.

ONNX Runtime runs the graph once. That gives every shape, and every value that does not depend on
the images, so only the operators that touch the images need a translation.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from keras import ops
from onnx import helper, numpy_helper

from gbn_core.last_operation import final_activation
from gbn_core.onnx_file import describer
from gbn_keras.backend import Tensor
from gbn_keras.layers.routing import current_routing
from gbn_keras.onnx_interpreter import (
    arithmetic,
    attention,
    fused,
    graph,
    normalization,
    quantized,
    rearranging,
    spatial,
)
from gbn_keras.onnx_interpreter.values import Flow, Node, Untranslatable

OPERATORS = {
    name: operator
    for module in (arithmetic, attention, fused, normalization, quantized, rearranging, spatial)
    for name, operator in module.OPERATORS.items()
}
_STANDARD_DOMAINS = ("", "ai.onnx")
_ROUNDED_TYPES = {"float16", "int8", "uint8", "int16", "uint16"}
_TYPES = _ROUNDED_TYPES | {"float", "double", "bool", "int32", "uint32", "int64", "uint64"}


class Program:
    """The path from a file's images to one of its outputs, for inputs of one shape.

    Args:
        gates: For each gated layer, the names of its branch weights and of its gate's logits.

    Attributes:
        rounds: Whether the graph is quantised or in float16, which no translation matches exactly.
        gates: As a dictionary. It is empty unless all of them are still in the graph.
    """

    def __init__(
        self, path: Path, feed: graph.Feed, output: str, gates: Sequence[tuple[str, str]] = ()
    ) -> None:
        model = graph.read(path)
        [(self.input, sample)], self.output = feed.items(), output
        graph.take_fixed_branches(model, feed, output)
        nodes, _ = graph.path_of_the_images(model.graph, self.input, output)
        if unknown := set(map(_operator, nodes)) - OPERATORS.keys():
            raise Untranslatable(f"its operator {min(unknown)} has no differentiable copy here")

        used = {name for node in nodes for name in (*node.input, *node.output) if name}
        stored = {
            e.name: numpy_helper.to_array(e) for e in model.graph.initializer if e.name in used
        }
        found, types = graph.computed(model, feed, sorted(used - stored.keys() - {self.input}))
        values = stored | found | feed
        empty = {name for name in used if getattr(values[name], "size", 1) == 0}
        nodes, flowing = graph.path_of_the_images(model.graph, self.input, output, empty)
        kinds = {re.findall(r"\w+", types[name])[-1] for name in used & flowing}
        if kinds - _TYPES:
            raise Untranslatable(f"it computes in {min(kinds - _TYPES)}")

        opset = max(e.version for e in model.opset_import if e.domain in _STANDARD_DOMAINS)
        # Any part of the model would keep all of it in memory.
        self.steps = [
            (onnx.NodeProto.FromString(each.SerializeToString()), _node(each, values, opset))
            for each in nodes
        ]
        rounds_within = any(_operator(each) in quantized.ROUNDING_WITHIN for each in nodes)
        self.rounds = rounds_within or bool(kinds & _ROUNDED_TYPES)
        self.constants = {name: _in_float32(values[name]) for name in used - flowing}
        self.shape = sample.shape
        marked = {name for pair in gates for name in pair}
        is_whole = marked <= used & flowing and all(
            values[name].shape[:-1] == sample.shape[:1] for name in marked
        )
        self.gates = dict(gates) if is_whole else {}

    def __call__(self, inputs: Tensor, wants_scores: bool) -> tuple[Tensor, bool]:
        """The output as `(batch, width)`, and whether a last softmax or sigmoid was left out."""
        count, size = ops.shape(inputs)[0], self.shape[0]

        def flow(rows: Tensor, shape: tuple[int, ...]) -> Flow:
            if size > 1:
                rows = ops.take(rows, ops.mod(ops.arange(count + -count % size), count), axis=0)
            return Flow(ops.reshape(rows, (-1, *shape)), shape)

        def rows(value: Flow) -> Tensor:
            values = ops.reshape(value.stacked(), (-1, math.prod(value.shape) // size))
            return values[:count] if size > 1 else values

        known: dict[str, Any] = {**self.constants, self.input: flow(inputs, self.shape)}
        route = current_routing()
        for proto, node in self.steps:
            results = OPERATORS[node.operator](node.on(*_inputs(proto, known)))
            results = results if isinstance(results, list) else [results]
            for name, result in zip(proto.output, results, strict=False):
                known[name] = result
                if name in self.gates:
                    weights = route.rerouted(rows(result), rows(known[self.gates[name]]))
                    known[name] = flow(weights, result.shape)
        if route.needs_gates:
            route.gate_logits += [rows(known[name]) for name in dict.fromkeys(self.gates.values())]
        scores = self._scores(known) if wants_scores else None
        return rows(scores or _value(self.output, known)), scores is not None

    def _scores(self, known: dict[str, Any]) -> Flow | None:
        describe = describer([proto for proto, _ in self.steps], self.input)
        if (activation := final_activation(self.output, describe)) is None:
            return None
        # A quantised activation is given levels, with their scale and zero point.
        scores, *factors = (known[name] for name in describe(activation)[1][:3] if name)
        return quantized.real(scores, *factors) if factors else scores


def _operator(proto: onnx.NodeProto) -> str:
    return proto.op_type if proto.domain in _STANDARD_DOMAINS else f"{proto.domain}.{proto.op_type}"


def _node(proto: onnx.NodeProto, values: dict[str, Any], opset: int) -> Node:
    """Without its inputs."""
    given = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
    attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in given.items()}
    first, result = values[proto.input[0]], values[proto.output[0]]
    dtypes = getattr(first, "dtype", None), getattr(result, "dtype", None)
    shape = getattr(result, "shape", ())
    return Node(_operator(proto), [], attributes, shape, dtypes, len(proto.output), opset)


def _value(name: str, known: dict[str, Any]) -> Any:
    if known.get(name) is None:
        raise Untranslatable(f"it uses {name}, a further output that has no differentiable copy")
    return known[name]


def _inputs(proto: onnx.NodeProto, known: dict[str, Any]) -> list[Any]:
    return [_value(name, known) if name else None for name in proto.input]


def _in_float32(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype("float32", copy=False) if is_float else value
