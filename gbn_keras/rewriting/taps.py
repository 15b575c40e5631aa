"""The rule that shows the features on both sides of chosen layers."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import keras

from gbn_keras.backend import Tensor
from gbn_keras.backend.private import specialize
from gbn_keras.rewriting.chain import features_of
from gbn_keras.rewriting.copying import Rule


@dataclass(frozen=True)
class Tap(Rule):
    """Runs each of `layers` through `watcher`.

    The watcher is given the original layer, its features and a function that computes its output.
    It returns the output.
    """

    layers: Collection[keras.Layer]
    watcher: Callable[[keras.Layer, Tensor, Callable[[], Tensor]], Tensor]

    def adapt(self, layer: keras.Layer, original: keras.Layer) -> None:
        if original not in self.layers:
            return
        kind = type(layer)

        def call(tapped: keras.Layer, inputs: Any, **options: Any) -> Tensor:
            compute = functools.partial(kind.call, tapped, inputs, **options)
            return self.watcher(original, features_of(inputs), compute)

        specialize(layer, type(f"Tapped{kind.__name__}", (kind,), {"call": call}))
