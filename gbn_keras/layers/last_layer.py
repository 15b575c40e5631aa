"""Gives a trained classifier a last layer for other classes."""

import keras
import numpy as np
from keras import layers, ops

from gbn_core.errors import InputError
from gbn_keras.layers.conversion import with_replacements
from gbn_keras.layers.inspection import is_graph

_WIDTHS = {layers.Dense: "units", layers.Conv2D: "filters"}
_SIDE_FOR_ANY_SIZE = 96
_ACTIVATIONS = (layers.Activation, layers.Softmax)


def with_new_last_layer(model: keras.Model, num_classes: int) -> keras.Model:
    """A copy that returns `num_classes` logits, from a new, untrained last layer."""
    leaves = _leaves(model)
    last = max((at for at, layer in enumerate(leaves) if layer.weights), default=None)
    refusal = InputError(
        f"The data has other classes than {model.name}, which does not end in one Dense or Conv2D "
        f"layer that could be replaced. Give it a last layer with {num_classes} outputs."
    )
    if last is None or type(leaves[last]) not in _WIDTHS or len(model.outputs) > 1:
        raise refusal
    old, after = leaves[last], leaves[last + 1 :]
    changes = {_WIDTHS[type(old)]: num_classes, "activation": None, "use_bias": True}
    new = type(old).from_config(old.get_config() | changes)
    replacements = {id(old): new}
    for layer in after:
        if isinstance(layer, _ACTIVATIONS):
            replacements[id(layer)] = layers.Identity(name=layer.name, dtype=layer.dtype_policy)
        elif isinstance(layer, layers.Reshape):
            replacements[id(layer)] = layers.Flatten(name=layer.name, dtype=layer.dtype_policy)
    copy = with_replacements(model, replacements)
    new.trainable = True
    if not _passes_on_its_bias(copy, new):
        raise refusal
    return copy


def _passes_on_its_bias(model: keras.Model, last: keras.Layer) -> bool:
    """It does not if a function that is no layer, such as a softmax, still follows."""
    shape = [size or _SIDE_FOR_ANY_SIZE for size in model.inputs[0].shape[1:]]
    image, bias = np.zeros((1, *shape), "float32"), last.bias.numpy()
    before = ops.convert_to_numpy(model(image))
    last.bias.assign(bias + 1)
    after = ops.convert_to_numpy(model(image))
    last.bias.assign(bias)
    return before.shape == (1, len(bias)) and np.allclose(after - before, 1, atol=0.1)


def _leaves(layer: keras.Layer) -> list[keras.Layer]:
    """In the order in which they run."""
    return [e for inner in layer.layers for e in _leaves(inner)] if is_graph(layer) else [layer]
