"""Rules for normalization layers."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import keras
from keras import layers, ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.backend.private import specialize
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.inspection import is_stock
from gbn_keras.layers.routing import current_routing
from gbn_keras.rewriting.chain import Chain, features_of
from gbn_keras.rewriting.convolutions import FastConv2D, PaddedConv2D
from gbn_keras.rewriting.copying import Rule

# The fused kernel raises a smaller epsilon to this.
_SMALLEST_EPSILON = 1e-5


def is_plain_normalization(layer: keras.Layer) -> bool:
    """Whether it is a stock batch normalization that would take an image's channels."""
    return is_stock(layer, layers.BatchNormalization) and layer.axis in (-1, 3)


def fixed_factors(layer: keras.Layer) -> tuple[Tensor, Tensor] | None:
    """The layer's scale and shift at inference, if they are the same for every example."""
    if isinstance(layer, GatedBatchNormalization):
        route = current_routing()
        is_one_branch = isinstance(route.domains, Integral) and route.domains in range(
            layer.num_domains
        )
        if not is_one_branch or route.record_gates:
            return None
        scale, shift = layer.branch_factors(layer.moving_mean, layer.moving_variance)
        return scale[route.domains], shift[route.domains]
    scale = ops.rsqrt(ops.add(layer.moving_variance, layer.epsilon))
    scale = scale * layer.gamma if layer.scale else scale
    shift = -scale * layer.moving_mean
    return scale, shift + layer.beta if layer.center else shift


def _convolution_in(layer: keras.Layer) -> keras.Layer:
    return layer.parts[1] if isinstance(layer, PaddedConv2D) else layer


class FoldNormalization(Rule):
    """Folds batch normalization, or one forced branch, into the fast convolution before it."""

    def merge(self, first: keras.Layer, second: keras.Layer) -> keras.Layer | None:
        convolution = _convolution_in(first)
        if (
            isinstance(convolution, FastConv2D)
            and convolution.activation is keras.activations.linear
            and (is_plain_normalization(second) or is_stock(second, GatedBatchNormalization))
        ):
            return _Folded([first, second])
        return None


class _Folded(Chain):
    def call(self, inputs: Any, training: bool = False) -> Tensor:
        first, normalization = self.parts
        # The routing is known only now.
        if training or (factors := fixed_factors(normalization)) is None:
            return super().call(inputs)
        scale, shift = (ops.cast(each, "float32") for each in factors)
        convolution = _convolution_in(first)
        kernel = ops.cast(convolution.kernel, "float32") * scale
        if convolution.bias is not None:
            shift += ops.cast(convolution.bias, "float32") * scale
        outputs = first.convolved(features_of(inputs), kernel, shift)
        return ops.cast(outputs, normalization.compute_dtype)


class FlatStandardization(Rule):
    """Standardizes whole images at once, because broadcasting along a few channels is slow."""

    def adapt(self, layer: keras.Layer, original: keras.Layer) -> None:
        if is_stock(layer, layers.Normalization) and not layer.invert:
            specialize(layer, _FlatNormalization)


class _FlatNormalization(layers.Normalization):
    def call(self, inputs: Tensor) -> Tensor:
        shape = tuple(inputs.shape[1:])
        if None in shape:
            return super().call(inputs)
        deviation = ops.maximum(ops.sqrt(self.variance), keras.config.epsilon())
        mean, scale = (
            ops.cast(ops.reshape(ops.broadcast_to(each, (1, *shape)), (1, -1)), self.compute_dtype)
            for each in (self.mean, 1 / deviation)
        )
        flat = ops.reshape(ops.cast(inputs, self.compute_dtype), (-1, math.prod(shape)))
        return ops.reshape((flat - mean) * scale, (-1, *shape))


class FusedNormalization(Rule):
    """Batch normalization in one kernel, for the training pass."""

    def adapt(self, layer: keras.Layer, original: keras.Layer) -> None:
        if (
            is_plain_normalization(layer)
            and (layer.scale, layer.center, layer.renorm) == (True, True, False)
            and layer.epsilon >= _SMALLEST_EPSILON
        ):
            specialize(layer, _FusedBatchNormalization)


class _FusedBatchNormalization(layers.BatchNormalization):
    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        is_usual = (
            training
            and self.trainable
            and mask is None
            and len(inputs.shape) == 4
            and keras.backend.standardize_dtype(inputs.dtype) == "float32"
            # A replica may get no example, which the fused kernel does not survive.
            and backend.replica_count() == 1
        )
        if not is_usual:
            return super().call(inputs, training, mask)
        outputs, *moments = backend.batch_normalization(inputs, self.gamma, self.beta, self.epsilon)
        for moving, seen in zip((self.moving_mean, self.moving_variance), moments, strict=True):
            moving.assign(self.momentum * moving + (1 - self.momentum) * ops.stop_gradient(seen))
        return outputs


@dataclass(frozen=True)
class NoMomentum(Rule):
    """A training pass then leaves these layers with the moments of that one batch."""

    layers: Collection[keras.Layer]

    def adapt(self, layer: keras.Layer, original: keras.Layer) -> None:
        if original in self.layers:
            layer.momentum = 0.0
