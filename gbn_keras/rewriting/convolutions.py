"""Rules that make convolutions faster on a CPU."""

from typing import Any

import keras
from keras import layers, ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.backend.private import specialize
from gbn_keras.layers.inspection import is_stock
from gbn_keras.rewriting import tiling, winograd
from gbn_keras.rewriting.chain import Chain
from gbn_keras.rewriting.copying import Rule

# Measured: up to here, tiles beat the convolution kernels.
NARROW_INPUT = 8
# Measured: from here on, Winograd's form beats them.
WINOGRAD_CHANNELS = 64


def is_plain_convolution(layer: keras.Layer) -> bool:
    return (
        is_stock(layer, layers.Conv2D)
        and layer.built
        and layer.data_format == "channels_last"
        and (layer.groups, *layer.dilation_rate) == (1, 1, 1)
    )


def quick_convolution(inputs: Tensor, kernel: Tensor, strides: Any, padding: str) -> Tensor:
    """`keras.ops.conv`, in its quickest form for a gradient in `inputs` alone."""
    is_traced_for_cpu = backend.uses_cpu_kernels() and backend.is_tracing(inputs)
    if is_traced_for_cpu and None not in tuple(inputs.shape[1:]):
        if kernel.shape[2] <= NARROW_INPUT:
            return tiling.convolution_with_tiled_gradient(inputs, kernel, strides, padding)
        if _suits_winograd(inputs, kernel, strides, padding, channels_per_side=8):
            return winograd.convolution(inputs, kernel)
    return ops.conv(inputs, kernel, strides, padding)


def _suits_winograd(
    inputs: Tensor, kernel: Tensor, strides: Any, padding: str, channels_per_side: int
) -> bool:
    """Whether a plain convolution has so many channels for its size that the transforms pay."""
    sizes = tuple(inputs.shape[1:3])
    if (*kernel.shape[:2], *strides, padding) != (3, 3, 1, 1, "same") or None in sizes:
        return False
    # On features smaller than the kernel, oneDNN's kernel gradient is a hundred times slower.
    if max(sizes) < 3:
        return True
    channels = min(kernel.shape[2:])
    is_exact = keras.backend.standardize_dtype(inputs.dtype) == "float32"
    return is_exact and channels >= max(WINOGRAD_CHANNELS, channels_per_side * max(sizes))


def _with_bias(outputs: Tensor, bias: Tensor | None) -> Tensor:
    return outputs if bias is None else backend.add_bias(outputs, ops.cast(bias, outputs.dtype))


class FastConvolutions(Rule):
    """Tiles for few channels and Winograd's form for many. Kernels may get no gradient."""

    def adapt(self, layer: keras.Layer, original: keras.Layer) -> None:
        if is_plain_convolution(layer):
            specialize(layer, FastConv2D)


class FastConv2D(layers.Conv2D):
    def call(self, inputs: Tensor) -> Tensor:
        return self.activation(self.convolved(inputs, self.kernel, self.bias))

    def convolved(
        self, inputs: Tensor, kernel: Tensor, bias: Tensor | None, padding: str | None = None
    ) -> Tensor:
        """The layer's linear part, with these weights."""
        inputs, kernel = ops.cast(inputs, self.compute_dtype), ops.cast(kernel, self.compute_dtype)
        outputs = quick_convolution(inputs, kernel, self.strides, padding or self.padding)
        return _with_bias(outputs, bias)


class MergePadding(Rule):
    """Lets a fast convolution do the padding before it, where that is its "same" padding."""

    def merge(self, first: keras.Layer, second: keras.Layer) -> keras.Layer | None:
        is_padding = is_stock(first, layers.ZeroPadding2D) and first.data_format == "channels_last"
        if is_padding and isinstance(second, FastConv2D) and second.padding == "valid":
            return PaddedConv2D([first, second])
        return None


class PaddedConv2D(Chain):
    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        layer = self.parts[1]
        return layer.activation(self.convolved(inputs, layer.kernel, layer.bias))

    def convolved(self, inputs: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        (zeros, layer), sizes = self.parts, tuple(inputs.shape[1:3])
        if None not in sizes:
            same = map(tiling.same_padding, sizes, layer.kernel_size, layer.strides)
            if tuple(same) == tuple(map(tuple, zeros.padding)):
                return layer.convolved(inputs, kernel, bias, "same")
        return layer.convolved(zeros(inputs), kernel, bias)


class WinogradInTraining(Rule):
    """Winograd's form where it pays for the kernel's gradient too."""

    def adapt(self, layer: keras.Layer, original: keras.Layer) -> None:
        if is_plain_convolution(layer):
            specialize(layer, _WinogradConv2D)


class _WinogradConv2D(layers.Conv2D):
    def call(self, inputs: Tensor) -> Tensor:
        kernel = ops.cast(self.kernel, inputs.dtype)
        if not _suits_winograd(inputs, kernel, self.strides, self.padding, channels_per_side=4):
            return super().call(inputs)
        return self.activation(_with_bias(winograd.convolution(inputs, kernel), self.bias))
