"""The values of a translated ONNX graph. All that depend on the images are float32."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.backend import Tensor

Shape = tuple[int, ...]


class Untranslatable(Exception):
    pass


def require_planar(shape: Shape) -> None:
    if len(shape) != 4:
        raise Untranslatable(f"it convolves or pools along {len(shape) - 2} axes")


class Flow(NamedTuple):
    """A value that depends on the images.

    The graph is translated at one batch size, where it has `shape`. The tensor holds any number of
    such batches along a first axis of its own, so a file with a fixed batch takes them all at once.
    Between convolutions it is `(images, height, width, channels)` instead.
    """

    tensor: Tensor
    shape: Shape
    is_image: bool = False

    def stacked(self, shape: Shape | None = None) -> Tensor:
        """As `(batches, *shape)`."""
        tensor = ops.transpose(self.tensor, (0, 3, 1, 2)) if self.is_image else self.tensor
        shape = self.shape if shape is None else shape
        return (
            tensor
            if tuple(tensor.shape[1:]) == shape and not self.is_image
            else ops.reshape(tensor, (-1, *shape))
        )

    def image(self) -> Tensor:
        if self.is_image:
            return self.tensor
        require_planar(self.shape)
        return ops.transpose(ops.reshape(self.tensor, (-1, *self.shape[1:])), (0, 2, 3, 1))

    def reshape(self, shape: Shape) -> "Flow":
        return self if shape == self.shape else Flow(self.stacked(shape), shape)

    def transpose(self, order: Sequence[int]) -> "Flow":
        shape = tuple(self.shape[axis] for axis in order)
        if self.is_image and list(order) == [0, 2, 3, 1]:
            return Flow(ops.reshape(self.tensor, (-1, *shape)), shape)
        if list(order) == [0, 3, 1, 2]:
            return Flow(ops.reshape(self.stacked(), (-1, *self.shape[1:])), shape, True)
        return Flow(ops.transpose(self.stacked(), [0, *(axis + 1 for axis in order)]), shape)


Value = Flow | np.ndarray


def aligned(value: Value, rank: int, as_image: bool = False) -> Tensor:
    """With `rank` axes after that of the batches, along which a constant has one item."""
    shape = (1,) * (rank - len(value.shape)) + tuple(value.shape)
    if isinstance(value, Flow):
        return value.reshape(shape).image() if as_image else value.stacked(shape)
    array = value.reshape(shape).astype("float32")
    return ops.convert_to_tensor(array.transpose(0, 2, 3, 1) if as_image else array[None])


def combined(function: Callable[..., Tensor], *given: Any) -> Any:
    """`function` of values that broadcast against each other. Constants give a constant."""
    values = [each if isinstance(each, Flow) else np.asarray(each, "float32") for each in given]
    if not (flows := [each for each in values if isinstance(each, Flow)]):
        return function(*values)
    shape = np.broadcast_shapes(*(each.shape for each in values))

    def keeps_the_batch(value: Value) -> bool:
        first = value.shape[0] if len(value.shape) == 4 else 1
        return first == (shape[0] if isinstance(value, Flow) else 1)

    has_image = any(each.is_image for each in flows)
    as_image = len(shape) == 4 and has_image and all(map(keeps_the_batch, values))

    def operand(value: Value) -> Tensor:
        if isinstance(value, np.ndarray) and as_image:
            # TensorFlow moves a convolution's bias onto such a constant, even one without channels.
            if value.size == 1:
                return ops.convert_to_tensor(value.reshape(()))
            value = value + np.zeros((shape[1], 1, 1), "float32")
        return aligned(value, len(shape), as_image)

    return Flow(ops.cast(function(*map(operand, values)), "float32"), shape, as_image)


def along(values: Any, axis: int, rank: int) -> Any:
    """A constant for each index of `axis`, shaped to broadcast; or one value for all."""
    if isinstance(values, Flow):
        return values
    if (values := np.asarray(values, "float32")).size == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (rank - axis % rank - 1))


@dataclasses.dataclass(frozen=True)
class Node:
    """One operation, with its inputs at hand. An input that was left out is None.

    Attributes:
        operator: Its type, after its domain unless that is the standard one.
        shape: Of its first output.
        dtypes: In the file, of its first input and its first output.
        kept: What `once` has made for it, which lasts from one trace to the next.
    """

    operator: str
    inputs: list[Any]
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    shape: Shape = ()
    dtypes: tuple[Any, Any] = (None, None)
    num_outputs: int = 1
    opset: int = 13
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def input(self, index: int, default: Any = None) -> Any:
        value = self.inputs[index] if index < len(self.inputs) else None
        return default if value is None else value

    def constant(self, index: int, name: str = "", default: Any = None) -> Any:
        """An input that must not depend on the images. Older opsets have it as an attribute."""
        if isinstance(value := self.input(index, self.attribute(name, default)), Flow):
            raise Untranslatable(f"input {index} of its {self.operator} depends on the images")
        return value

    def refuse(self, option: str, is_used: Any) -> None:
        if is_used:
            raise Untranslatable(f"its {self.operator} uses {option}")

    def on(self, *inputs: Any, **changes: Any) -> "Node":
        """The same node with other inputs, as a step of a compound operator."""
        return dataclasses.replace(self, inputs=list(inputs), **changes)

    def once(self, name: str, make: Callable[[], Any]) -> Any:
        """Made outside the trace, so that all traces share one copy of the weights."""
        if name not in self.kept:
            with backend.eagerly():
                self.kept[name] = make()
        return self.kept[name]

    def flow(self, tensor: Tensor) -> Flow:
        """The output, from a tensor that has its values in the order of `(batches, *shape)`."""
        return Flow(Flow(tensor, self.shape).stacked(), self.shape)


Operator = Callable[[Node], Any]
