"""The rule that sets the precision in which a model computes."""

from collections.abc import Collection
from dataclasses import dataclass

import keras

from gbn_keras.layers.inspection import all_layers
from gbn_keras.rewriting.copying import Rule


@dataclass(frozen=True)
class Precision(Rule):
    """Gives the layers a dtype policy, unless their weights are quantized or of another dtype.

    Attributes:
        kept: Layers that keep their own policy.
        exact: Layers that compute in float32 instead.
    """

    policy: str
    kept: Collection[keras.Layer] = ()
    exact: Collection[keras.Layer] = ()

    def adapt(self, layer: keras.Layer, original: keras.Layer) -> None:
        if original in self.kept and original not in self.exact:
            return
        policy = keras.dtype_policies.get("float32" if original in self.exact else self.policy)
        is_quantized = layer.dtype_policy.quantization_mode is not None
        if layer.variable_dtype == policy.variable_dtype and not is_quantized:
            layer.dtype_policy = policy


def float32_rules(model: keras.Layer) -> list[Rule]:
    """What makes a model in mixed precision compute in float32. Any other model needs none."""
    is_mixed = any(layer.compute_dtype != layer.variable_dtype for layer in all_layers(model))
    return [Precision("float32")] if is_mixed else []
