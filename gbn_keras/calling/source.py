"""A source that can also be called inside a compiled function."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gbn_core.errors import brief
from gbn_core.source import Source
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling import graphs
from gbn_keras.gradients import Gradient


class Query(NamedTuple):
    output: str
    width: int
    wants_scores: bool = False  # what a final softmax or sigmoid was given, in the output's place
    training: bool = False
    backward: Gradient | None = None  # the backward pass that it is meant for, if not the true one


class Answer(NamedTuple):
    values: Tensor
    are_scores: bool = False


class TensorSource(Source):
    """A model that gives tensors for tensors.

    Attributes:
        shows_gates: Whether its gated layers follow `gbn.routing`.
        hides_gates: Whether it is an export that has gates.
        is_thread_safe: Whether several attacks may call it at once.
        is_translation: Whether `call` runs a translation, which `run` must confirm.
        is_approximate: Whether the translation cannot round as the original does.
        has_own_backward: Whether it changes its backward pass itself, being outside the graph.
    """

    shows_gates = hides_gates = is_thread_safe = False
    is_translation = is_approximate = has_own_backward = False

    def in_float32(self) -> "TensorSource":
        """The same model without mixed precision, as it is judged and exported."""
        return self

    def fast(self) -> "TensorSource":
        """The same model in float32, in the form that is quickest to attack."""
        return self

    def settings(self) -> list[object] | None:
        """What a trace of it holds fixed and its owner can change. None if that is unknown."""
        return []

    @property
    def variables(self) -> list[Tensor]:
        """The Keras variables that `call` reads."""
        return []

    def call(self, inputs: Tensor, query: Query) -> Answer:
        """Differentiable in `inputs`. It is called only if there is no `gradient_obstacle`."""
        raise NotImplementedError

    def digest(self) -> str | None:
        """Of its weights, if they can be read."""
        return None

    def hidden_gradients(self, inputs: np.ndarray, query: Query) -> set[str]:
        """The names of the gradients that have something to go around, if it `has_own_backward`."""
        raise NotImplementedError

    def gradient_obstacle(self, inputs: np.ndarray, query: Query) -> str | None:
        """Why it gives no gradient, if it gives none."""

        def gradient(at: Tensor) -> Tensor:
            return backend.input_gradient(lambda x: (self.call(x, query).values, ()), at)[0]

        try:
            backend.compile_function(gradient, self.variables)(inputs)
        except MemoryError:
            raise
        except Exception as error:  # Any operation may lack a gradient, or a traced form.
            return f"taking one failed ({brief(error)})"
        return None


def answer_from(outputs: Tensor, query: Query) -> Answer:
    scores = graphs.scores_behind(outputs) if query.wants_scores else None
    return Answer(outputs) if scores is None else Answer(scores, True)


def public_attributes(layer: object) -> list[object]:
    return [value for name, value in vars(layer).items() if not name.startswith("_")]


def digest_of(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()
