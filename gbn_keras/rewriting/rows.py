"""Feature maps with the batch as their last axis, for narrow networks under XLA.

With few channels last, a CPU moves a few numbers at a time. With the batch last, each pixel of each
channel is one long row: a convolution is a choice of rows and one matrix product over tiles of
outputs, and the rows may stay in whatever order that leaves.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from keras import ops

from gbn_keras.backend import Tensor, stored
from gbn_keras.rewriting.tiling import outputs_and_margin

# Measured: from this many outputs in a tile on, the product runs at full speed.
ENOUGH_OUTPUTS = 48


@dataclass(frozen=True)
class Rows:
    """
    Attributes:
        values: `(outer, channels, inner, batch)`.
        places: For each pixel, its number among the `outer * inner`. Some may belong to no pixel.
    """

    values: Tensor
    places: np.ndarray

    @classmethod
    def of(cls, features: Tensor) -> Self:
        _, height, width, channels = features.shape
        rows = ops.transpose(ops.reshape(features, (-1, height * width * channels)))
        places = np.arange(height * width).reshape(height, width)
        return cls(ops.reshape(rows, (height * width, channels, 1, -1)), places)

    def channels_last(self) -> Tensor:
        numbers = self._numbers(self.places)
        return ops.reshape(ops.transpose(self._taken(numbers)), (-1, *numbers.shape))

    def scaled_and_shifted(self, scale: Tensor, shift: Tensor) -> Self:
        """By factors that are `(channels,)` or `(batch, channels)`."""
        _, channels, _, _ = self.values.shape
        scale, shift = (
            ops.cast(ops.transpose(ops.reshape(each, (-1, channels))), self.values.dtype)[:, None]
            for each in (scale, shift)
        )
        return replace(self, values=self.values * scale + shift)

    def moments(self) -> tuple[Tensor, Tensor]:
        """As `example_moments`."""
        outer, _, inner, _ = self.values.shape
        is_pixel = np.isin(np.arange(outer * inner), self.places).reshape(outer, 1, inner, 1)

        def average(values: Tensor) -> Tensor:
            pixels = values if is_pixel.all() else ops.where(is_pixel, values, 0.0)
            return ops.sum(pixels, (0, 2)) / self.places.size

        values = ops.cast(self.values, "float32")
        mean = average(values)
        return ops.transpose(mean), ops.transpose(average(ops.square(values - mean[:, None])))

    def convolved(self, kernel: Tensor, strides: tuple[int, int], padding: str) -> Self:
        """As `keras.ops.conv`, but `kernel` gets no gradient.

        The corners of the outputs' 2x2 blocks come in four runs, which `pooled` need not sort.
        """
        filters = kernel.shape[-1]
        half = 1 if 4 * filters >= ENOUGH_OUTPUTS else 2
        reads, outputs = [], []
        kernel = ops.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)])
        for axis, (size, stride) in enumerate(zip(self.places.shape, strides, strict=True)):
            taps = kernel.shape[3 * axis] - 1
            count, before = outputs_and_margin(size, taps, stride, padding)
            outputs.append(count)
            window = np.arange((2 * half - 1) * stride + taps)
            read = window[:, None] + stride * np.arange(0, count, 2 * half) - before
            reads.append(np.where((read >= 0) & (read < size), read, -1))
            tap = window - stride * np.arange(2 * half).reshape(half, 2, 1)
            kernel = ops.take(kernel, np.where((tap >= 0) & (tap < taps), tap, taps), 3 * axis)
        # From (half, 2, window) twice, channels and filters.
        matrix = ops.transpose(kernel, (1, 4, 7, 0, 3, 2, 5, 6))
        matrix = ops.reshape(matrix, (4 * filters * half**2, -1))
        down, across = reads
        padded = np.pad(self.places, (0, 1), constant_values=-1)
        patches = self._numbers(padded[down[:, None, :, None], across[None, :, None, :]])
        patches = ops.reshape(self._taken(np.moveaxis(patches, -1, 2)), (matrix.shape[1], -1))
        shape = (2, 2, half, half, down.shape[1], across.shape[1])
        places = np.arange(math.prod(shape)).reshape(shape).transpose(4, 2, 0, 5, 3, 1)
        places = places.reshape(2 * half * down.shape[1], -1)[: outputs[0], : outputs[1]]
        values = ops.reshape(
            _product(ops.stop_gradient(matrix), patches), (4, filters, math.prod(shape[2:]), -1)
        )
        return type(self)(values, places)

    def pooled(self) -> Self:
        """The largest of each 2x2 block. Ties go to the first, as in the stock layer."""
        height, width = (size // 2 for size in self.places.shape)
        blocks = self.places[: 2 * height, : 2 * width].reshape(height, 2, width, 2)
        corners = blocks.transpose(1, 3, 0, 2).reshape(4, -1)
        order = corners[0].argsort()
        numbers = self._numbers(corners[:, order]).transpose(0, 2, 1)
        values = _first_largest(ops.reshape(self._taken(numbers), (*numbers.shape, -1)))
        return type(self)(values[None], order.argsort().reshape(height, width))

    def _numbers(self, places: np.ndarray) -> np.ndarray:
        """The rows of these places, with a new last axis of channels. A place of -1 gives -1."""
        _, channels, inner, _ = self.values.shape
        places = places[..., None]
        numbers = (places // inner * channels + np.arange(channels)) * inner + places % inner
        return np.where(places < 0, -1, numbers)

    def _taken(self, numbers: np.ndarray) -> Tensor:
        """`(numbers.size, batch)`, with zeros for -1."""
        count, numbers = math.prod(self.values.shape[:3]), numbers.ravel()
        rows = ops.reshape(self.values, (count, -1))
        if np.array_equal(numbers, np.arange(count)):
            return rows
        if numbers.min() < 0:
            rows = ops.pad(rows, [(0, 1), (0, 0)])
        return ops.take(stored(rows), np.where(numbers < 0, count, numbers).astype("int32"), axis=0)


def _product(matrix: Tensor, patches: Tensor) -> Tensor:
    """With a gradient in `patches` alone. XLA is slow to multiply by a transposed view."""
    transposed = stored(ops.transpose(matrix))
    return ops.custom_gradient(
        lambda at: (ops.matmul(matrix, at), lambda upstream: ops.matmul(transposed, upstream))
    )(patches)


@ops.custom_gradient
def _first_largest(corners: Tensor) -> tuple[Tensor, object]:
    """Of four along the first axis. The automatic gradient would take several passes more."""
    first, second, third, fourth = ops.unstack(corners, 4)
    largest = stored(ops.maximum(ops.maximum(first, second), ops.maximum(third, fourth)))
    later = ops.where(second == largest, 1.0, ops.where(third == largest, 2.0, 3.0))
    winner = stored(ops.where(first == largest, 0.0, later))

    def gradient(upstream: Tensor) -> Tensor:
        is_winner = ops.equal(winner, np.arange(4, dtype="float32").reshape(4, 1, 1, 1))
        return ops.where(is_winner, stored(upstream), 0.0)

    return largest, gradient
