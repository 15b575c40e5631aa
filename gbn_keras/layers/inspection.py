"""Looks inside any Keras model: Functional, Sequential, subclassed or nested."""

from typing import Any

import keras

from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization


def all_layers(root: keras.Layer) -> list[keras.Layer]:
    """`root` and every layer in it, each once, parents first."""
    found: dict[int, keras.Layer] = {}

    def visit(value: Any) -> None:
        if isinstance(value, keras.Layer):
            if id(value) not in found:
                found[id(value)] = value
                # Only a Model lists its layers publicly.
                visit(value.layers if isinstance(value, keras.Model) else vars(value))
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                visit(item)

    visit(root)
    return list(found.values())


def trunk_layers(root: keras.Layer) -> list[keras.Layer]:
    """`all_layers`, without those inside gates."""
    inside = all_layers(root)
    gates = [
        layer.gate for layer in inside if isinstance(getattr(layer, "gate", None), keras.Layer)
    ]
    skipped = {id(layer) for gate in gates for layer in all_layers(gate)}
    return [layer for layer in inside if id(layer) not in skipped]


def is_graph(layer: keras.Layer) -> bool:
    """Whether the layer is a Functional or Sequential model that is called as Keras calls it."""
    kind: Any = type(layer)
    # Functional has no public name. It is the class that makes a Model of a Function.
    stock = [each for each in kind.__mro__ if {keras.Function, keras.Model} <= {*each.__bases__}]
    if isinstance(layer, keras.Sequential):
        stock = [keras.Sequential]
    return bool(stock) and _is_called_like(layer, stock[-1])


def is_stock(layer: keras.Layer, kind: type[keras.Layer]) -> bool:
    """Whether the layer is of that very class, and its `call` was not replaced."""
    return type(layer) is kind and _is_called_like(layer, kind)


def _is_called_like(layer: keras.Layer, kind: Any) -> bool:
    has_its_call = getattr(layer.call, "__func__", None) is kind.call
    return has_its_call and layer.call.__self__ is layer and type(layer).__call__ is kind.__call__


def is_wrapper(model: keras.Model) -> bool:
    """Whether `gbn.wrap` made it of a Keras model."""
    return hasattr(model, "around") and getattr(model, "model", None) is not None


def gated_layers(model: keras.Layer) -> list[GatedBatchNormalization]:
    return [layer for layer in all_layers(model) if isinstance(layer, GatedBatchNormalization)]


def float_weights(model: keras.Layer) -> list[keras.Variable]:
    """The weights and statistics that can be averaged."""
    return [weight for weight in model.weights if "float" in weight.dtype]
