"""A convolution's gradient in its inputs, computed in tiles.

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
    before: int  # zeros in front


def _axis(size: int, taps: int, stride: int, padding: str, tile: int) -> Axis:
    outputs, before = outputs_and_margin(size, taps, stride, padding)
    return Axis(outputs, tile, tile * stride, before)


def outputs_and_margin(size: int, taps: int, stride: int, padding: str) -> tuple[int, int]:
    """A convolution's outputs along an axis, and the zeros in front of its inputs."""
    before, after = same_padding(size, taps, stride) if padding == "same" else (0, 0)
    return (before + size + after - taps) // stride + 1, before


def same_padding(size: int, taps: int, stride: int) -> tuple[int, int]:
    """The zeros that `padding="same"` puts before and after an axis."""
    total = max((math.ceil(size / stride) - 1) * stride + taps - size, 0)
    return total // 2, total - total // 2


def _tile(channels: int, strides: tuple[int, int]) -> int:
    return next(
        size for size in (1, 2, 4) if channels * size**2 * math.prod(strides) >= ENOUGH_CHANNELS
    )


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
