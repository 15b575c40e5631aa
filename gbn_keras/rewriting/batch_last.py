"""The rule that runs narrow networks on `Rows`, for inference passes that XLA compiles whole."""

import dataclasses
from typing import Any

import keras
from keras import layers, ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.backend.private import specialize
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.gates import ChannelStatistics, SharedGate, channel_statistics
from gbn_keras.layers.inspection import all_layers, is_stock, trunk_layers
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.rewriting.chain import Chain, features_of
from gbn_keras.rewriting.convolutions import NARROW_INPUT, is_plain_convolution
from gbn_keras.rewriting.copying import Rule
from gbn_keras.rewriting.normalization import fixed_factors, is_plain_normalization
from gbn_keras.rewriting.rows import Rows

# Measured: up to here, rows under XLA beat the convolution kernels.
NARROW_OUTPUT = 16
# Known to compile under XLA, gradients included. Any other layer keeps a model off that path.
_COMPILABLE = (
    layers.InputLayer, layers.Conv2D, layers.Dense, layers.BatchNormalization, layers.MaxPooling2D,
    layers.AveragePooling2D, layers.GlobalAveragePooling2D, layers.ZeroPadding2D, layers.Flatten,
    layers.Reshape, layers.Activation, layers.ReLU, layers.LeakyReLU, layers.Softmax, layers.Add,
    layers.Dropout, layers.Rescaling, layers.Normalization, keras.Sequential,
    GatedBatchNormalization, ModeNormalization, SharedGate, ChannelStatistics,
)  # fmt: skip
_ELEMENTWISE = (keras.activations.linear, keras.activations.relu)


def suits_batch_last(model: keras.Layer, uses_gates: bool) -> bool:
    """Whether the model's convolutions are all so narrow that XLA wins on a CPU."""
    inside = all_layers(model) if uses_gates else trunk_layers(model)
    convolutions = [layer for layer in inside if isinstance(layer, layers.Conv2D)]
    return (
        backend.uses_cpu_kernels()
        and bool(convolutions)
        and all(map(_is_narrow, convolutions))
        and all(map(_is_compilable, inside))
    )


def _is_compilable(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Function):
        return all(isinstance(operation, keras.Layer) for operation in layer.operations)
    return type(layer) in _COMPILABLE and is_stock(layer, type(layer))


def _is_narrow(layer: keras.Layer) -> bool:
    return (
        is_plain_convolution(layer)
        and layer.kernel.shape[2] <= NARROW_INPUT
        and layer.filters <= NARROW_OUTPUT
    )


class BatchLast(Rule):
    """From a narrow convolution on, the features stay rows for as long as the layers take them."""

    def adapt(self, layer: keras.Layer, original: keras.Layer) -> None:
        if _is_narrow(layer):
            specialize(layer, _RowsConv2D)

    def merge(self, first: keras.Layer, second: keras.Layer) -> keras.Layer | None:
        parts = first.parts if isinstance(first, _OnRows) else [first]
        if isinstance(parts[0], _RowsConv2D) and _keeps_rows(parts[0]) and _keeps_rows(second):
            return _OnRows([*parts, second])
        return None


class _RowsConv2D(layers.Conv2D):
    def call(self, inputs: Tensor) -> Tensor:
        if None in tuple(inputs.shape[1:]):
            return super().call(inputs)
        return self.activation(self.convolved(Rows.of(inputs)).channels_last())

    def convolved(self, rows: Rows) -> Rows:
        rows = rows.convolved(ops.cast(self.kernel, rows.values.dtype), self.strides, self.padding)
        if self.bias is None:
            return rows
        return rows.scaled_and_shifted(ops.ones_like(self.bias), self.bias)


class _OnRows(Chain):
    def call(self, inputs: Any, training: bool = False) -> Tensor:
        features, *probabilities = keras.tree.flatten(inputs)
        if training or None in tuple(features.shape[1:]):
            return super().call(inputs)
        return self.through_parts(_on_rows, [Rows.of(features), *probabilities]).channels_last()


def _keeps_rows(layer: keras.Layer) -> bool:
    if type(layer) in (_RowsConv2D, layers.Activation):
        return layer.activation in _ELEMENTWISE
    if type(layer) is layers.MaxPooling2D:
        settings = (layer.data_format, layer.pool_size, layer.strides, layer.padding)
        return settings == ("channels_last", (2, 2), (2, 2), "valid")
    kinds = (layers.ReLU, layers.LeakyReLU, GatedBatchNormalization, ModeNormalization)
    return type(layer) in kinds or is_plain_normalization(layer)


def _on_rows(layer: keras.Layer, inputs: Any) -> Rows:
    rows = features_of(inputs)
    rows = dataclasses.replace(rows, values=ops.cast(rows.values, layer.compute_dtype))
    match layer:
        case _RowsConv2D():
            rows = layer.convolved(rows)
            return dataclasses.replace(rows, values=layer.activation(rows.values))
        case layers.MaxPooling2D():
            return rows.pooled()
        case layers.BatchNormalization():
            factors: Any = fixed_factors(layer)
        case ModeNormalization():
            factors = layer.factors(rows.channels_last(), rows.moments()[0], training=False)
        case GatedBatchNormalization():
            factors = _gated_factors(layer, rows, inputs)
        case _:
            return dataclasses.replace(rows, values=layer.call(rows.values))
    return rows.scaled_and_shifted(*factors)


def _gated_factors(layer: keras.Layer, rows: Rows, inputs: Any) -> tuple[Any, Any]:
    """XLA drops the channels-last features, unless the gate needs more than their moments."""
    if layer.gate is None:
        return layer.factors([rows.channels_last(), inputs[1]], training=False)

    def pooled_gate(features: Tensor, training: bool) -> Tensor:
        values = channel_statistics(*rows.moments())
        for each in layer.gate.layers[1:]:
            values = each(values)
        return values

    gate = pooled_gate if layer.gate_kind == "pooled" else None
    return layer.factors(rows.channels_last(), training=False, gate=gate)
