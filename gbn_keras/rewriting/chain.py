"""The base of the layers that rules merge others into."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from gbn_keras.backend import Tensor
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization


class Chain(keras.Layer):
    """Calls its parts in turn. A subclass takes a quicker way where it has one.

    Its inputs are the features, and then the probabilities for each part that reads a shared gate.
    """

    def __init__(self, parts: Sequence[keras.Layer]) -> None:
        super().__init__(name="chain", dtype="float32", autocast=False)
        self.parts = list(parts)
        self.built = True

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        return self.through_parts(lambda part, given: part(given), inputs)

    def compute_output_spec(self, inputs: Any, training: bool = False) -> keras.KerasTensor:
        return self.through_parts(lambda part, given: part.compute_output_spec(given), inputs)

    def through_parts(self, apply: Callable[[keras.Layer, Any], Any], inputs: Any) -> Any:
        features, *probabilities = inputs if isinstance(inputs, list | tuple) else [inputs]
        for part in self.parts:
            reads_gate = isinstance(part, GatedBatchNormalization) and part.gate is None
            features = apply(part, [features, probabilities.pop(0)] if reads_gate else features)
        return features


def features_of(inputs: Any) -> Any:
    """The inputs of a normalization layer, without a shared gate's probabilities."""
    return inputs[0] if isinstance(inputs, list | tuple) else inputs
