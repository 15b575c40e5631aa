"""Plain functions as sources: of tensors, which give gradients, or of NumPy arrays."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_core.last_operation import LastOperation
from gbn_core.source import named_outputs
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling import graphs
from gbn_keras.calling.source import Answer, Query, TensorSource, answer_from

ONLY_QUERIED = "it can only be queried"


class BlackBox:
    """A classifier that can only be queried, such as a service.

    Args:
        predict: From a float32 NumPy batch of images to its logits or probabilities.
    """

    def __init__(self, predict: Callable[[np.ndarray], np.ndarray]) -> None:
        self.predict = predict
        self._width = 0

    def __call__(self, images: Tensor) -> Tensor:
        if not self._width:
            self._width = self.query(np.zeros((1, *images.shape[1:]), "float32")).shape[1]
        return backend.call_host(self.query, images, self._width)

    def query(self, images: np.ndarray) -> np.ndarray:
        return np.asarray(self.predict(np.asarray(images)), "float32").reshape(len(images), -1)


class FunctionSource(TensorSource):
    """It is given tensors if it returns tensors for them, and otherwise arrays."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        self._takes_tensors: bool | None = None

    @property
    def shows_gates(self) -> bool:  # type: ignore[override]
        return bool(self._takes_tensors)

    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        function = self.function
        if isinstance(function, BlackBox):
            return {"0": function.query(inputs)}
        if self._takes_tensors is None:
            # Arrays cannot come first: a function that takes either would lose its gradients. One
            # of arrays may refuse a tensor in any way, and a failure on arrays too is reported.
            with contextlib.suppress(Exception):
                returned = keras.tree.flatten(function(ops.convert_to_tensor(inputs)))
                self._takes_tensors = any(map(ops.is_tensor, returned))
        if self._takes_tensors:
            outputs = named_outputs(function(ops.convert_to_tensor(inputs)))
            return {name: ops.convert_to_numpy(each) for name, each in outputs.items()}
        # The function may well standardise its argument in place.
        returned = function(inputs.copy())
        self._takes_tensors = False
        outputs = named_outputs(returned) or {"0": returned}
        return {name: np.asarray(each) for name, each in outputs.items()}

    def call(self, inputs: Tensor, query: Query) -> Answer:
        return answer_from(named_outputs(self.function(inputs))[query.output], query)

    def last_operation(self, inputs: np.ndarray, output: str) -> LastOperation:
        query = Query(output, 0)
        if self.gradient_obstacle(inputs, query):
            return "unknown"
        return graphs.last_operation(lambda x: self.call(x, query).values, inputs)

    def gradient_obstacle(self, inputs: np.ndarray, query: Query) -> str | None:
        return super().gradient_obstacle(inputs, query) if self._takes_tensors else ONLY_QUERIED
