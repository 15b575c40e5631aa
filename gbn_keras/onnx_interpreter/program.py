"""An ONNX graph as `keras.ops`, which gives it gradients.

ONNX Runtime runs the graph once. That gives every shape, and every value that does not depend on
the images, so only the operators that touch the images need a translation.
"""

from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from keras import ops
from onnx import helper, numpy_helper

from gbn_core.last_operation import final_activation
from gbn_core.onnx_file import describer, session_for
from gbn_keras.backend import Tensor
from gbn_keras.onnx_interpreter import arithmetic, spatial
from gbn_keras.onnx_interpreter.values import Flow, Node, Untranslatable, Value

OPERATORS = arithmetic.OPERATORS | spatial.OPERATORS


class Program:
    """The path from a file's images to one of its outputs, for inputs of one shape.

    Attributes:
        rounds: Whether the graph is quantised or in float16, as its translation is not.
    """

    def __init__(self, path: Path, feed: dict[str, np.ndarray], output: str) -> None:
        model = onnx.inliner.inline_local_functions(onnx.load(path, "protobuf"))
        [(self.input, sample)], self.output = feed.items(), output
        self.opset = max(
            each.version for each in model.opset_import if each.domain in ("", "ai.onnx")
        )
        self.nodes, flowing = _path_of_the_images(model.graph, self.input, output)
        if unknown := {each.op_type for each in self.nodes if each.op_type not in OPERATORS}:
            raise Untranslatable(f"its operator {min(unknown)} has no differentiable copy here")

        stored = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        used = {name for node in self.nodes for name in (*node.input, *node.output) if name}
        computed = sorted(used - stored.keys() - {self.input})
        del model.graph.output[:]
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, computed))
        found = session_for(model.SerializeToString(), is_optimized=False).run(computed, feed)
        values = stored | dict(zip(computed, found, strict=True)) | feed
        self.rounds = any(
            values[name].dtype in ("float16", "int8", "uint8") for name in used & flowing
        )
        self.shapes = {name: values[name].shape for name in used}
        self.constants = {name: _in_float32(values[name]) for name in used - flowing}
        self.batch_size = len(sample)

    def __call__(self, inputs: Tensor, wants_scores: bool) -> tuple[Tensor, bool]:
        """The output as `(batch, width)`, and whether a last softmax or sigmoid was left out."""
        count, size = ops.shape(inputs)[0], self.batch_size
        if size > 1:
            inputs = ops.take(inputs, ops.mod(ops.arange(count + -count % size), count), axis=0)
        shape = self.shapes[self.input]
        known: dict[str, Value] = {
            **self.constants,
            self.input: Flow(ops.reshape(inputs, (-1, *shape)), shape),
        }
        scores = self._scores() if wants_scores else None
        for proto in self.nodes:
            shapes = [self.shapes.get(name, ()) for name in proto.output]
            node = Node(proto, [known.get(name) for name in proto.input], shapes, self.opset)
            results = OPERATORS[proto.op_type](node)
            known.update(zip(proto.output, results if isinstance(results, list) else [results]))  # noqa: B905
        result = known[scores or self.output]
        assert isinstance(result, Flow)
        values = ops.reshape(result.stacked(), (-1, np.prod(result.shape, dtype=int) // size))
        return values[:count] if size > 1 else values, scores is not None

    def _scores(self) -> str | None:
        describe = describer(self.nodes, self.input)
        activation = final_activation(self.output, describe)
        return None if activation is None else describe(activation)[1][0]


def _path_of_the_images(
    graph: onnx.GraphProto, images: str, output: str
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes from the images to the output, and all values that depend on the pixels."""
    flowing, reached = {images}, []
    for node in graph.node:
        # A branch or a loop can read the images without listing them.
        has_body = any(each.HasField("g") for each in node.attribute)
        if has_body or (node.op_type not in ("Shape", "Size") and flowing & set(node.input)):
            flowing.update(node.output)
            reached.append(node)
    needed, nodes = {output}, []
    for node in reversed(reached):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    if not nodes:
        raise Untranslatable("its output does not depend on the images")
    return nodes[::-1], flowing


def _in_float32(array: np.ndarray) -> np.ndarray:
    return array.astype("float32") if array.dtype.kind == "f" else array
