"""Narrow networks on `Rows`, for the inference passes that XLA compiles whole on a CPU.

Each layer still returns channels-last features, so any layer may follow. Those known here read the
rows behind their input instead, and the graph drops what nobody reads.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.layers.fast_paths import (
    NARROW_INPUT,
    fixed_factors,
    is_plain_convolution,
    replacing_calls,
)
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.gates import ChannelStatistics, SharedGate, channel_statistics
from gbn_keras.layers.inspection import all_layers, trunk_layers
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.layers.rows import Rows

# Measured: up to here, rows under XLA beat the convolution kernels.
NARROW_OUTPUT = 16
# Known to compile under XLA, gradients included. Any other layer keeps a model off that path.
_FUSABLE = (
    layers.InputLayer, layers.Conv2D, layers.Dense, layers.BatchNormalization, layers.MaxPooling2D,
    layers.AveragePooling2D, layers.GlobalAveragePooling2D, layers.ZeroPadding2D, layers.Flatten,
    layers.Reshape, layers.Activation, layers.ReLU, layers.LeakyReLU, layers.Softmax, layers.Add,
    layers.Dropout, layers.Rescaling, layers.Normalization, keras.Sequential,
    GatedBatchNormalization, ModeNormalization, SharedGate, ChannelStatistics,
)  # fmt: skip


def pays_to_fuse(model: keras.Layer, uses_gates: bool) -> bool:
    """Whether the model's convolutions are all so narrow that XLA wins on a CPU."""
    inside = all_layers(model) if uses_gates else trunk_layers(model)
    convolutions = [layer for layer in inside if isinstance(layer, layers.Conv2D)]
    return (
        backend.uses_cpu_kernels()
        and bool(convolutions)
        and all(map(_is_narrow, convolutions))
        and all(map(_is_fusable, inside))
    )


def fused_inference(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """As `fast_inference`, for a pass that XLA compiles whole."""
    return replacing_calls(model, _Rewriter().replacement)


def _is_fusable(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Function):
        return all(isinstance(operation, keras.Layer) for operation in layer.operations)
    return type(layer) in _FUSABLE


def _is_narrow(layer: keras.Layer) -> bool:
    return (
        is_plain_convolution(layer)
        and layer.kernel.shape[2] <= NARROW_INPUT
        and layer.filters <= NARROW_OUTPUT
    )


def _is_plain_pooling(layer: keras.Layer) -> bool:
    return (
        type(layer) is layers.MaxPooling2D
        and layer.data_format == "channels_last"
        and (layer.pool_size, layer.strides, layer.padding) == ((2, 2), (2, 2), "valid")
    )


class _Rewriter:
    def __init__(self) -> None:
        self.behind: list[tuple[Tensor, Rows]] = []

    def replacement(self, layer: keras.Layer) -> Callable[..., Tensor] | None:
        if _is_narrow(layer):
            return functools.partial(self._convolution, layer)
        form = _pooling if _is_plain_pooling(layer) else _FORMS.get(type(layer))
        return form and functools.partial(self._following, form, layer)

    def _convolution(self, layer: keras.Layer, inputs: Tensor) -> Tensor:
        if None in tuple(inputs.shape[1:]):
            return type(layer).call(layer, inputs)
        rows = self._rows_behind(inputs) or Rows.of(inputs)
        rows = rows.convolved(ops.cast(layer.kernel, inputs.dtype), layer.strides, layer.padding)
        if layer.bias is not None:
            rows = rows.scaled_and_shifted(ops.ones_like(layer.bias), layer.bias)
        if layer.activation not in _ELEMENTWISE:
            return layer.activation(rows.channels_last())
        return self._shown(dataclasses.replace(rows, values=layer.activation(rows.values)))

    def _following(
        self, form: Callable[..., Any], layer: keras.Layer, inputs: Any, **options: Any
    ) -> Tensor:
        rows = self._rows_behind(inputs[0] if isinstance(inputs, list | tuple) else inputs)
        found = None if rows is None or options.get("training") else form(layer, rows, inputs)
        if found is None:
            return type(layer).call(layer, inputs, **options)
        return self._shown(found) if isinstance(found, Rows) else found

    def _rows_behind(self, features: Tensor) -> Rows | None:
        return next((rows for shown, rows in self.behind if shown is features), None)

    def _shown(self, rows: Rows) -> Tensor:
        self.behind.append((rows.channels_last(), rows))
        return self.behind[-1][0]


def _pooling(layer: keras.Layer, rows: Rows, inputs: Tensor) -> Rows:
    return rows.pooled()


def _activation(layer: keras.Layer, rows: Rows, inputs: Tensor) -> Rows | None:
    if type(layer) is layers.Activation and layer.activation not in _ELEMENTWISE:
        return None
    return dataclasses.replace(rows, values=type(layer).call(layer, rows.values))


def _plain_normalization(layer: keras.Layer, rows: Rows, inputs: Tensor) -> Rows | None:
    factors = fixed_factors(layer)
    return factors and rows.scaled_and_shifted(*factors)


def _gated_normalization(layer: keras.Layer, rows: Rows, inputs: Any) -> Rows:
    return rows.scaled_and_shifted(*layer._factors(inputs, training=False))


def _mode_normalization(layer: keras.Layer, rows: Rows, inputs: Tensor) -> Rows:
    return rows.scaled_and_shifted(*layer._factors(inputs, rows.moments()[0], training=False))


def _statistics(layer: keras.Layer, rows: Rows, inputs: Tensor) -> Tensor:
    return ops.cast(channel_statistics(*rows.moments()), layer.compute_dtype)


_ELEMENTWISE = (keras.activations.linear, keras.activations.relu)
_FORMS: dict[type, Callable[..., Any]] = {
    **dict.fromkeys((layers.ReLU, layers.LeakyReLU, layers.Activation), _activation),
    layers.BatchNormalization: _plain_normalization,
    GatedBatchNormalization: _gated_normalization,
    ModeNormalization: _mode_normalization,
    ChannelStatistics: _statistics,
}
