"""Faster forms of stock layers, for the training pass on a CPU. See `fast_paths`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.layers import winograd
from gbn_keras.layers.fast_paths import is_plain_convolution, replacing_calls, suits_winograd

# The fused kernel raises a smaller epsilon to this.
_SMALLEST_EPSILON = 1e-5


def fast_training(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Within it, `model(x, training=True)` gives the same outputs and gradients, faster."""
    return replacing_calls(model, _replacement)


def _replacement(layer: keras.Layer) -> Callable[..., Tensor] | None:
    if is_plain_convolution(layer):
        return functools.partial(_convolution, layer)
    # A replica may get no example, which the fused kernel does not survive.
    if type(layer) is layers.BatchNormalization and backend.replica_count() == 1:
        return functools.partial(_normalization, layer)
    return None


def _convolution(layer: keras.Layer, inputs: Tensor) -> Tensor:
    kernel = ops.cast(layer.kernel, inputs.dtype)
    if not suits_winograd(inputs, kernel, layer.strides, layer.padding, channels_per_side=4):
        return type(layer).call(layer, inputs)
    outputs = winograd.convolution(inputs, kernel)
    if layer.bias is not None:
        outputs = backend.add_bias(outputs, ops.cast(layer.bias, inputs.dtype))
    return layer.activation(outputs)


def _normalization(layer: keras.Layer, inputs: Tensor, **options: Any) -> Tensor:
    is_usual = (
        options.get("training")
        and options.get("mask") is None
        and (layer.trainable, layer.scale, layer.center, layer.renorm) == (True, True, True, False)
        and layer.epsilon >= _SMALLEST_EPSILON
        and len(inputs.shape) == 4
        and layer.axis in (-1, 3)
        and keras.backend.standardize_dtype(inputs.dtype) == "float32"
    )
    if not is_usual:
        return type(layer).call(layer, inputs, **options)
    outputs, *moments = backend.batch_normalization(inputs, layer.gamma, layer.beta, layer.epsilon)
    for moving, observed in zip((layer.moving_mean, layer.moving_variance), moments, strict=True):
        moving.assign(layer.momentum * moving + (1 - layer.momentum) * ops.stop_gradient(observed))
    return outputs
