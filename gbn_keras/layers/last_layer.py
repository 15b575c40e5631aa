"""Gives a trained classifier a last layer for other classes."""

import keras
from keras import layers

from gbn_core.errors import InputError
from gbn_keras.layers.conversion import is_graph, with_replacements

_WIDTHS = {layers.Dense: "units", layers.Conv2D: "filters"}
_ACTIVATIONS = (layers.Activation, layers.Softmax)


def with_new_last_layer(model: keras.Model, num_classes: int) -> keras.Model:
    """A copy that returns `num_classes` logits, from a last layer that is drawn anew."""
    leaves = _leaves(model)
    last = max((at for at, layer in enumerate(leaves) if layer.weights), default=None)
    if last is None or type(leaves[last]) not in _WIDTHS or len(model.outputs) > 1:
        raise InputError(
            f"The data has other classes than {model.name}, which does not end in one Dense or "
            f"Conv2D layer that could be replaced. Give it a last layer with {num_classes} outputs."
        )
    old, after = leaves[last], leaves[last + 1 :]
    changes = {_WIDTHS[type(old)]: num_classes, "activation": None}
    new = type(old).from_config(old.get_config() | changes)
    replacements = {id(old): new}
    for layer in after:
        if isinstance(layer, _ACTIVATIONS):
            replacements[id(layer)] = layers.Identity(name=layer.name, dtype=layer.dtype_policy)
        elif isinstance(layer, layers.Reshape):
            replacements[id(layer)] = layers.Flatten(name=layer.name, dtype=layer.dtype_policy)
    copy = with_replacements(model, replacements)
    new.trainable = True
    return copy


def _leaves(layer: keras.Layer) -> list[keras.Layer]:
    """In the order in which they run."""
    return [e for inner in layer.layers for e in _leaves(inner)] if is_graph(layer) else [layer]
