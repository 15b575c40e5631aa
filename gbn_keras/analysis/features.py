"""Watches the normalization layers of any model during an eager pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras.backend import Tensor
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.inspection import computing_in, trunk_layers
from gbn_keras.layers.mode_normalization import ModeNormalization

_KINDS = (keras.layers.BatchNormalization, GatedBatchNormalization, ModeNormalization)

# Given a layer, its features and a function that computes its output; returns the output.
Watcher = Callable[[keras.Layer, np.ndarray, Callable[[], Tensor]], Tensor]


def normalization_layers(classifier: keras.Model) -> list[keras.Layer]:
    """The channels-last ones, in the order of `summary(expand_nested=True)`, outside the gates."""
    return [
        layer
        for layer in trunk_layers(classifier)
        if isinstance(layer, _KINDS)
        and layer.built
        and getattr(layer, "axis", -1) in (-1, layer.input_spec and layer.input_spec.ndim - 1)
    ]


def require_normalization(classifier: keras.Model) -> list[keras.Layer]:
    if not (found := normalization_layers(classifier)):
        raise InputError("This analysis is about normalization layers; the classifier has none.")
    return found


def watch(classifier: keras.Model, images: np.ndarray, watcher: Watcher) -> None:
    """Runs the classifier in inference mode on all the images at once."""
    with _watched(require_normalization(classifier), watcher), computing_in(classifier, "float32"):
        classifier(ops.convert_to_tensor(images), training=False)


@contextlib.contextmanager
def _watched(layers: list[keras.Layer], watcher: Watcher) -> Iterator[None]:
    def call(layer: keras.Layer, inputs: Any, **options: Any) -> Tensor:
        features = inputs[0] if isinstance(inputs, list | tuple) else inputs
        compute = functools.partial(type(layer).call, layer, inputs, **options)
        return watcher(layer, ops.convert_to_numpy(features), compute)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            vars(layer)["call"] = functools.partial(call, layer)
            stack.callback(vars(layer).pop, "call")
        yield
