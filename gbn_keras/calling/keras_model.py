"""A Keras model as a source."""

from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_core.last_operation import LastOperation
from gbn_core.layout import MOST_COLOUR_CHANNELS
from gbn_core.source import Shape, named_outputs
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling import graphs
from gbn_keras.calling.source import (
    COPY_TOLERANCE,
    Answer,
    Query,
    TensorSource,
    answer_from,
    digest_of,
    relative_gap,
)
from gbn_keras.layers.routing import routing
from gbn_keras.rewriting import Rule, float32_rules, inference_rules, rewrite

SIDE_FOR_ANY_SIZE = 96
RANDOM_PASSES = 4


def first_shape(model: keras.Layer) -> Shape | None:
    """Of one input, as the model was built."""
    shape = (model.get_build_config() or {}).get("input_shape")
    is_one = isinstance(shape, list | tuple) and all(isinstance(n, int | None) for n in shape)
    return tuple(shape[1:]) if is_one else None  # type: ignore[index]


def _like_input(model: keras.Layer, inputs: Tensor) -> Any:
    is_graph = isinstance(model, keras.Function)
    return keras.tree.pack_sequence_as(model.input, [inputs]) if is_graph else inputs


class KerasSource(TensorSource):
    shows_gates = is_thread_safe = True

    def __init__(self, model: Any) -> None:
        self.model = model
        self.name = f"The model {self.model.name}"
        if inputs := getattr(self.model, "inputs", None):
            self.declare([(each.shape, each.dtype) for each in inputs])
            if self.takes_bytes:
                # The same layers. Keras would cast to the input's type, which has no gradient.
                floats = keras.Input(batch_shape=inputs[0].shape, name=inputs[0].name)
                self.model = keras.models.clone_model(
                    model,
                    floats if isinstance(model, keras.Sequential) else _like_input(model, floats),
                    lambda layer: layer,
                )
        elif shape := first_shape(self.model):
            # A subclassed model may take other sizes than its first, but no other layout.
            if len(shape) < 3:
                self.input_shape = shape if len(shape) == 1 else (None, None)
            elif (shape[0] or 0) <= MOST_COLOUR_CHANNELS < (shape[-1] or 0):
                self.input_shape = (shape[0], None, None)
        # Keras does not hold a model to its declared batch size.
        self.fixed_batch = None

    def in_float32(self, inputs: np.ndarray | None = None) -> "KerasSource":
        if not (rules := float32_rules(self.model)):
            return self
        if inputs is None:
            if (shape := first_shape(self.model) or self.input_shape) is None:
                return self
            sizes = (size or SIDE_FOR_ANY_SIZE for size in shape)
            inputs = np.random.default_rng(0).random((2, *sizes), "float32")
        return KerasSource(rewrite(self.model, rules)) if self.is_copyable(inputs) else self

    def fast(self) -> "KerasSource":
        return KerasSource(rewrite(self.model, [*float32_rules(self.model), *inference_rules()]))

    def is_copyable(self, inputs: np.ndarray) -> bool:
        """Whether `rewrite` keeps what it computes. Most rules would round a mixed one anew."""
        rules = [] if float32_rules(self.model) else inference_rules()
        return self.agrees_with(KerasSource(rewrite(self.model, [Rule(), *rules])), inputs)

    def agrees_with(self, copy: TensorSource, inputs: np.ndarray) -> bool:
        if isinstance(copy, KerasSource) and copy.model is self.model:
            return True
        expected = self._replayed(self, inputs)
        try:
            gap = relative_gap(self._replayed(copy, inputs), expected)
        except Exception:  # A copy that runs its author's code may fail in any way.
            return False
        if gap <= COPY_TOLERANCE:
            return True
        # A model that draws without a seed variable differs from itself, too.
        own = (relative_gap(self._replayed(self, inputs), expected) for _ in range(RANDOM_PASSES))
        return gap <= 2 * max(own)

    def _replayed(self, source: TensorSource, inputs: np.ndarray) -> np.ndarray:
        """All outputs of a pass that leaves the seeds and the statistics as they were."""
        with backend.eagerly(), backend.true_float32(), routing(), keras.StatelessScope():
            outputs = source.run(inputs)
        return np.concatenate([np.ravel(each).astype("float32") for each in outputs.values()])

    @property
    def variables(self) -> list[Tensor]:
        return self.model.variables

    def packed(self, inputs: Tensor) -> Any:
        """In the list or dict that the model was built with."""
        return _like_input(self.model, inputs)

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
