"""The values of a translated ONNX graph."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from keras import ops

from gbn_keras.backend import Tensor


class Untranslatable(Exception):
    pass


def require_planar(shape: tuple[int, ...]) -> None:
    if len(shape) != 4:
        raise Untranslatable(f"it convolves or pools along {len(shape) - 2} axes, not 2")


class Flow(NamedTuple):
    """A value that depends on the images.

    The graph is translated at one batch size, where it has `shape`. The tensor holds any number of
    such batches along a first axis of its own, so a file with a fixed batch takes them all at once.
    Between convolutions it is `(images, height, width, channels)` instead.
    """

    tensor: Tensor
    shape: tuple[int, ...]
    is_image: bool = False

    def stacked(self, shape: tuple[int, ...] | None = None) -> Tensor:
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


Value = Flow | np.ndarray


class Node(NamedTuple):
    """One operation, with its inputs at hand. An input that was left out is None."""

    proto: onnx.NodeProto
    inputs: list[Any]
    shapes: list[tuple[int, ...]]  # of its outputs
    opset: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    def attribute(self, name: str, default: Any = None) -> Any:
        for each in self.proto.attribute:
            if each.name == name:
                value = onnx.helper.get_attribute_value(each)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def constant(self, index: int, name: str = "", default: Any = None) -> Any:
        """An input that must not depend on the images. Older opsets have it as an attribute."""
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, Flow):
            raise Untranslatable(f"input {index} of its {self.proto.op_type} depends on the images")
        return self.attribute(name, default) if value is None else value

    def flow(self, tensor: Tensor) -> Flow:
        """The output, from a tensor that has its values in the order of `(batches, *shape)`."""
        return Flow(Flow(tensor, self.shape).stacked(), self.shape)
