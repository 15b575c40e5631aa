"""Watches the normalization layers of any model during an eager pass."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras.backend import Tensor
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.inspection import trunk_layers
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.rewriting import float32_rules, rewrite
from gbn_keras.rewriting.taps import Tap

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
    is_ready = False

    def tap(layer: keras.Layer, features: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return watcher(layer, ops.convert_to_numpy(features), compute) if is_ready else compute()

    rules = [*float32_rules(classifier), Tap(require_normalization(classifier), tap)]
    tapped = rewrite(classifier, rules)
    # Copying a model, and its first call, may pass other inputs through the layers.
    tapped(ops.convert_to_tensor(images[:1]), training=False)
    is_ready = True
    tapped(ops.convert_to_tensor(images), training=False)
