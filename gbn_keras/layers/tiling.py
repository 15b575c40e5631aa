"""Convolution as one matrix product over tiles of outputs.

A CPU's convolution kernels starve on few channels. Computing a tile of neighbouring outputs at
once multiplies the channels by the tile's area, at the price of some products with zero.
"""

import math
from typing import NamedTuple

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.backend import Tensor

ENOUGH_CHANNELS = 16


class Axis(NamedTuple):
    """One spatial axis of a tiled convolution."""

    outputs: int
    tile: int  # outputs in a tile
    block: int  # inputs between two tiles
    span: int  # blocks that a tile reads
    before: int  # zeros in front

    @property
    def tiles(self) -> int:
        return math.ceil(self.outputs / self.tile)

    @property
    def padded(self) -> int:
        return (self.tiles + self.span - 1) * self.block


def _axis(size: int, taps: int, stride: int, padding: str, tile: int) -> Axis:
    outputs = math.ceil(size / stride) if padding == "same" else (size - taps) // stride + 1
    before = max((outputs - 1) * stride + taps - size, 0) // 2
    span = math.ceil(((tile - 1) * stride + taps) / (tile * stride))
    return Axis(outputs, tile, tile * stride, span, before)


def same_padding(size: int, taps: int, stride: int) -> tuple[int, int]:
    """The zeros that `padding="same"` puts before and after an axis."""
    total = max((math.ceil(size / stride) - 1) * stride + taps - size, 0)
    return total // 2, total - total // 2


def _tile(channels: int, strides: tuple[int, int]) -> int:
    return next(
        size for size in (1, 2, 4) if channels * size**2 * math.prod(strides) >= ENOUGH_CHANNELS
    )


def tiled_convolution(
    features: Tensor, kernel: Tensor, strides: tuple[int, int], padding: str
) -> Tensor:
    """`keras.ops.conv` for channels-last features of a known size."""
    _, height, width, channels = features.shape
    filters = kernel.shape[-1]
    tile = _tile(channels, strides)
    down, across = (
        _axis(size, taps, stride, padding, tile)
        for size, taps, stride in zip((height, width), kernel.shape, strides, strict=False)
    )
    margins = [
        (axis.before, max(axis.padded - size - axis.before, 0))
        for axis, size in ((down, height), (across, width))
    ]
    padded = ops.pad(features, [(0, 0), *margins, (0, 0)])[:, : down.padded, : across.padded]
    blocks = _to_blocks(padded, down.block, across.block)
    patches = ops.concatenate(
        [
            blocks[:, row : row + down.tiles, column : column + across.tiles]
            for row in range(down.span)
            for column in range(across.span)
        ],
        axis=-1,
    )

    def shifted(row: int, column: int) -> Tensor:
        starts = (row * strides[0], column * strides[1])
        room = [
            (start, axis.span * axis.block - start - taps)
            for axis, start, taps in zip((down, across), starts, kernel.shape, strict=False)
        ]
        return ops.pad(kernel, [*room, (0, 0), (0, 0)])

    kernels = ops.concatenate([shifted(*divmod(at, tile)) for at in range(tile**2)], axis=-1)
    kernels = ops.reshape(kernels, (1, down.span * down.block, across.span * across.block, -1))
    matrix = ops.reshape(_to_blocks(kernels, down.block, across.block), (patches.shape[-1], -1))
    tiles = ops.matmul(ops.reshape(patches, (-1, patches.shape[-1])), matrix)
    tiles = ops.reshape(tiles, (-1, down.tiles, across.tiles, tile, tile * filters))
    outputs = ops.reshape(
        ops.transpose(tiles, (0, 1, 3, 2, 4)), (-1, down.tiles * tile, across.tiles * tile, filters)
    )
    return outputs[:, : down.outputs, : across.outputs]


def _to_blocks(values: Tensor, down: int, across: int) -> Tensor:
    _, height, width, channels = values.shape
    rows, columns = height // down, width // across
    split = ops.reshape(values, (-1, rows, down, columns, across * channels))
    return ops.reshape(
        ops.transpose(split, (0, 1, 3, 2, 4)), (-1, rows, columns, down * across * channels)
    )


def max_pool_2x2(features: Tensor) -> Tensor:
    """Ties go to the first position, as in the stock layer."""
    _, height, width, channels = features.shape
    even = features[:, : height // 2 * 2, : width // 2 * 2]
    pairs = ops.reshape(even, (-1, height // 2, 2, width // 2, 2, channels))
    for axis in (4, 2):
        first, second = ops.unstack(pairs, 2, axis)
        pairs = ops.where(first >= second, first, second)
    return pairs


def convolution_with_tiled_gradient(
    features: Tensor, kernel: Tensor, strides: tuple[int, int], padding: str
) -> Tensor:
    """`keras.ops.conv`, whose gradient in `features` is a forward convolution with wide outputs.

    It gives `kernel` no gradient.
    """
    _, height, width, channels = features.shape
    kernel, tile = ops.stop_gradient(ops.copy(kernel)), _tile(channels, strides)
    sizes = (height, width)
    axes = [
        _axis(*along, padding, tile) for along in zip(sizes, kernel.shape, strides, strict=False)
    ]

    def gradient(upstream: Tensor) -> Tensor:
        margins = []
        for size, taps, stride, axis in zip(sizes, kernel.shape, strides, axes, strict=False):
            lead, reach = _reach(axis, taps, stride)
            needed = (math.ceil(size / axis.block) - 1) * tile + reach
            margins.append((lead, max(needed - lead - axis.outputs, 0)))
        flipped = _gradient_kernel(kernel, tuple(axes), tuple(strides))
        blocks = ops.conv(ops.pad(upstream, [(0, 0), *margins, (0, 0)]), flipped, tile)
        return _from_blocks(blocks, axes[0].block, axes[1].block, height, width)

    return ops.custom_gradient(lambda at: (ops.conv(at, kernel, strides, padding), gradient))(
        features
    )


def _reach(axis: Axis, taps: int, stride: int) -> tuple[int, int]:
    """How many outputs before a block's first one hear from it, and how many in all."""
    lead = (taps - 1 - axis.before) // stride
    return lead, lead + (axis.block - 1 + axis.before) // stride + 1


@backend.fused
def _gradient_kernel(kernel: Tensor, axes: tuple[Axis, ...], strides: tuple[int, ...]) -> Tensor:
    # Input `block * i + r` hears from output `tile * i + j - lead` through the tap `tap[j, r]`.
    flipped = ops.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)])
    for position, axis in enumerate(axes):
        taps, stride = kernel.shape[position], strides[position]
        lead, reach = _reach(axis, taps, stride)
        tap = np.arange(axis.block) + axis.before + stride * (lead - np.arange(reach)[:, None])
        flipped = ops.take(flipped, np.where((tap >= 0) & (tap < taps), tap, taps), 2 * position)
    flipped = ops.transpose(flipped, (0, 2, 5, 1, 3, 4))
    return ops.reshape(flipped, (*flipped.shape[:3], -1))


@backend.fused
def _from_blocks(blocks: Tensor, down: int, across: int, height: int, width: int) -> Tensor:
    _, rows, columns, depth = blocks.shape
    blocks = ops.reshape(blocks, (-1, rows, columns, down, depth // down))
    whole = (-1, rows * down, columns * across, depth // (down * across))
    return ops.reshape(ops.transpose(blocks, (0, 1, 3, 2, 4)), whole)[:, :height, :width]
