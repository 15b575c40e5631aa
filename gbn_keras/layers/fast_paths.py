"""Faster forms of stock layers, for the inference passes that attacks make on a CPU.

They replace methods of the layers while a model is traced, so they reach into any model, and the
layers are as before afterwards. An evaluation does that to a copy of the model where it can.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import keras
from keras import layers, ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.inspection import all_layers
from gbn_keras.layers.routing import current_routing
from gbn_keras.rewriting import tiling, winograd

# Measured: up to here, tiles beat the convolution kernels.
NARROW_INPUT = 8
# Measured: from here on, Winograd's form beats them.
WINOGRAD_CHANNELS = 64


def is_plain_convolution(layer: keras.Layer) -> bool:
    return (
        type(layer) is layers.Conv2D
        and layer.built
        and layer.data_format == "channels_last"
        and (layer.groups, *layer.dilation_rate) == (1, 1, 1)
    )


def has_fast_paths(model: keras.Layer) -> bool:
    return backend.is_on_cpu() and any(map(_Rewriter().replacement, all_layers(model)))


def quick_convolution(inputs: Tensor, kernel: Tensor, strides: Any, padding: str) -> Tensor:
    """`keras.ops.conv`, in its quickest form for a gradient in `inputs` alone."""
    if (
        backend.uses_cpu_kernels()
        and backend.is_tracing(inputs)
        and None not in tuple(inputs.shape[1:])
    ):
        if kernel.shape[2] <= NARROW_INPUT:
            return tiling.convolution_with_tiled_gradient(inputs, kernel, strides, padding)
        if suits_winograd(inputs, kernel, strides, padding, channels_per_side=8):
            return winograd.convolution(inputs, kernel)
    return ops.conv(inputs, kernel, strides, padding)


def suits_winograd(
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


def fast_inference(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Within it, `model(x, training=False)` gives the same outputs and input gradients, faster."""
    return replacing_calls(model, _Rewriter().replacement)


@contextlib.contextmanager
def replacing_calls(
    model: keras.Layer, replacement: Callable[[keras.Layer], Callable[..., Tensor] | None]
) -> Iterator[None]:
    """On a CPU, gives each layer the `call` that `replacement` has for it, if any."""
    with contextlib.ExitStack() as stack:
        for layer in (
            all_layers(model) if backend.uses_cpu_kernels() and backend.is_tracing(()) else ()
        ):
            if (call := replacement(layer)) and "call" not in vars(layer):
                vars(layer)["call"] = call
                stack.callback(vars(layer).pop, "call")
        yield


class _Rewriter:
    def __init__(self) -> None:
        # Each linear convolution's output, and how to compute it again with other weights.
        self.convolved: list[tuple[Tensor, keras.Layer, Tensor]] = []
        # Each ZeroPadding2D's output, the layer, and its input.
        self.padded: list[tuple[Tensor, keras.Layer, Tensor]] = []

    def replacement(self, layer: keras.Layer) -> Callable[..., Tensor] | None:
        if is_plain_convolution(layer):
            return functools.partial(self._convolution, layer)
        if type(layer) is layers.ZeroPadding2D and layer.data_format == "channels_last":
            return functools.partial(self._padding, layer)
        if type(layer) is layers.Normalization and not layer.invert:
            return functools.partial(_standardization, layer)
        if type(layer) in (layers.BatchNormalization, GatedBatchNormalization):
            return functools.partial(self._normalization, layer)
        return None

    def _padding(self, layer: keras.Layer, inputs: Tensor) -> Tensor:
        self.padded.append((type(layer).call(layer, inputs), layer, inputs))
        return self.padded[-1][0]

    def _unpadded(self, convolution: keras.Layer, inputs: Tensor) -> tuple[Tensor, str]:
        """Lets the convolution do the padding before it, where that is its "same" padding."""
        for outputs, layer, before in self.padded:
            sizes = tuple(before.shape[1:3])
            if outputs is inputs and convolution.padding == "valid" and None not in sizes:
                same = map(tiling.same_padding, sizes, convolution.kernel_size, convolution.strides)
                if tuple(same) == tuple(map(tuple, layer.padding)):
                    return before, "same"
        return inputs, convolution.padding

    def _convolve(self, layer: keras.Layer, inputs: Tensor, kernel: Tensor, bias: Any) -> Tensor:
        inputs, padding = self._unpadded(layer, inputs)
        outputs = quick_convolution(inputs, ops.cast(kernel, inputs.dtype), layer.strides, padding)
        return outputs if bias is None else backend.add_bias(outputs, ops.cast(bias, inputs.dtype))

    def _convolution(self, layer: keras.Layer, inputs: Tensor) -> Tensor:
        outputs = self._convolve(layer, inputs, layer.kernel, layer.bias)
        if layer.activation is keras.activations.linear:
            self.convolved.append((outputs, layer, inputs))
        return layer.activation(outputs)

    def _normalization(self, layer: keras.Layer, inputs: Any, **options: Any) -> Tensor:
        """Folds fixed factors into the convolution before. The graph drops the unused original."""
        features = inputs[0] if isinstance(inputs, list | tuple) else inputs
        source = next((entry for entry in self.convolved if entry[0] is features), None)
        factors = None if source is None or options.get("training") else fixed_factors(layer)
        if source is None or factors is None:
            return type(layer).call(layer, inputs, **options)
        (_, convolution, before), (scale, shift) = source, factors
        kernel = ops.cast(convolution.kernel, "float32") * scale
        if convolution.bias is not None:
            shift += ops.cast(convolution.bias, "float32") * scale
        return ops.cast(self._convolve(convolution, before, kernel, shift), layer.compute_dtype)


def _standardization(layer: keras.Layer, inputs: Tensor) -> Tensor:
    """On whole images, because broadcasting along a few channels is slow."""
    shape = tuple(inputs.shape[1:])
    if None in shape:
        return type(layer).call(layer, inputs)
    deviation = ops.maximum(ops.sqrt(layer.variance), keras.config.epsilon())
    mean, scale = (
        ops.cast(ops.reshape(ops.broadcast_to(each, (1, *shape)), (1, -1)), layer.compute_dtype)
        for each in (layer.mean, 1 / deviation)
    )
    flat = ops.reshape(ops.cast(inputs, layer.compute_dtype), (-1, math.prod(shape)))
    return ops.reshape((flat - mean) * scale, (-1, *shape))


def fixed_factors(layer: keras.Layer) -> tuple[Tensor, Tensor] | None:
    """The layer's scale and shift, if they are the same for every example."""
    if isinstance(layer, GatedBatchNormalization):
        route = current_routing()
        if not isinstance(route.domains, Integral) or route.record_gates:
            return None
        scale, shift = layer.branch_factors(layer.moving_mean, layer.moving_variance)
        return scale[route.domains], shift[route.domains]
    if layer.axis not in (-1, 3):
        return None
    scale = ops.rsqrt(ops.add(layer.moving_variance, layer.epsilon))
    scale = scale * layer.gamma if layer.scale else scale
    shift = -scale * layer.moving_mean
    return scale, shift + layer.beta if layer.center else shift
