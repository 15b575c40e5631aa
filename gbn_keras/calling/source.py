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

# Of the largest output: how far rounding may move a rewritten copy or a trace.
COPY_TOLERANCE = 1e-3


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
        can_change: Whether its owner can make it compute something else. A file cannot.
        shows_gates: Whether its gated layers follow `gbn.routing`.
        hides_gates: Whether it is an export that has gates.
        is_thread_safe: Whether several attacks may call it at once.
        is_translation: Whether `call` runs a translation, which `run` must confirm.
        is_approximate: Whether the translation cannot round as the original does.
        has_own_backward: Whether it changes its backward pass itself, being outside the graph.
    """

    can_change = True
    shows_gates = hides_gates = is_thread_safe = False
    is_translation = is_approximate = has_own_backward = False

    def in_float32(self, inputs: np.ndarray | None = None) -> "TensorSource":
        """The same model without mixed precision, if a trial on `inputs` finds it copyable."""
        return self

    def fast(self) -> "TensorSource":
        """The same model in float32, in the form that is quickest to attack."""
        return self

    def agrees_with(self, copy: "TensorSource", inputs: np.ndarray) -> bool:
        """Whether a rewritten copy gives its outputs."""
        return copy is self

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


def relative_gap(found: np.ndarray, expected: np.ndarray) -> float:
    """The greatest difference, as a share of the largest value. NaN and infinity count as 0."""
    if found.shape != expected.shape:
        return np.inf
    found, expected = (
        np.nan_to_num(each.astype("float64"), posinf=0, neginf=0) for each in (found, expected)
    )
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-30))


def digest_of(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()
