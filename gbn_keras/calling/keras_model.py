"""A Keras model as a source."""

from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_core.last_operation import LastOperation
from gbn_core.layout import MOST_COLOUR_CHANNELS
from gbn_core.source import Shape, named_outputs
from gbn_keras.backend import Tensor
from gbn_keras.calling import graphs
from gbn_keras.calling.source import (
    Answer,
    Query,
    TensorSource,
    answer_from,
    digest_of,
    public_attributes,
)
from gbn_keras.layers.inspection import all_layers
from gbn_keras.rewriting import float32_rules, inference_rules, rewrite


def first_shape(model: keras.Layer) -> Shape | None:
    """Of one input, as the model was built."""
    shape = (model.get_build_config() or {}).get("input_shape")
    is_one = isinstance(shape, list | tuple) and all(isinstance(n, int | None) for n in shape)
    return tuple(shape[1:]) if is_one else None  # type: ignore[index]


class KerasSource(TensorSource):
    shows_gates = is_thread_safe = True

    def __init__(self, model: Any) -> None:
        self.model = model
        self.name = f"The model {self.model.name}"
        if inputs := getattr(self.model, "inputs", None):
            self.declare([(each.shape, each.dtype) for each in inputs])
        elif shape := first_shape(self.model):
            # A subclassed model may take other sizes than its first, but no other layout.
            if len(shape) < 3:
                self.input_shape = shape if len(shape) == 1 else (None, None)
            elif (shape[0] or 0) <= MOST_COLOUR_CHANNELS < (shape[-1] or 0):
                self.input_shape = (shape[0], None, None)
        # Keras does not hold a model to its declared batch size.
        self.fixed_batch = None

    def in_float32(self) -> "KerasSource":
        return KerasSource(rewrite(self.model, float32_rules(self.model)))

    def fast(self) -> "KerasSource":
        return KerasSource(rewrite(self.model, [*float32_rules(self.model), *inference_rules()]))

    def settings(self) -> list[object]:
        found: list[object] = list(self.variables)
        for layer in all_layers(self.model):
            found += [layer, layer.dtype_policy, layer.trainable, *public_attributes(layer)]
        return found

    @property
    def variables(self) -> list[Tensor]:
        return self.model.variables

    def packed(self, inputs: Tensor) -> Any:
        """In the list or dict that the model was built with."""
        if isinstance(self.model, keras.Function):
            return keras.tree.pack_sequence_as(self.model.input, [inputs])
        return inputs

    def named(self, returned: Any) -> dict[str, Tensor]:
        is_list = isinstance(returned, list | tuple) and len(returned) > 1
        return named_outputs(returned, getattr(self.model, "output_names", ()) if is_list else ())

    def _outputs(self, inputs: Tensor, training: bool) -> dict[str, Tensor]:
        return self.named(self.model(self.packed(inputs), training=training))

    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self._outputs(ops.convert_to_tensor(inputs), training=False)
        return {name: ops.convert_to_numpy(each) for name, each in outputs.items()}

    def call(self, inputs: Tensor, query: Query) -> Answer:
        return answer_from(self._outputs(inputs, query.training)[query.output], query)

    def last_operation(self, inputs: np.ndarray, output: str) -> LastOperation:
        return graphs.last_operation(lambda x: self._outputs(x, training=False)[output], inputs)

    def digest(self) -> str:
        return digest_of(self.model.get_weights())

    def gradient_obstacle(self, inputs: np.ndarray, query: Query) -> str | None:
        return None
