"""A source that can also be called inside a compiled function."""

import contextlib
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gbn_core.errors import brief
from gbn_core.source import Source
from gbn_keras import backend
from gbn_keras.backend import Tensor


class Query(NamedTuple):
    output: str
    width: int
    wants_scores: bool = False  # what a final softmax or sigmoid was given, in the output's place
    training: bool = False
    detour: str | None = None  # the backward pass that it is meant for, if not the true one


class Answer(NamedTuple):
    values: Tensor
    are_scores: bool = False


class TensorSource(Source):
    """
    Attributes:
        shows_gates: Whether its gated layers follow `gbn.routing`.
        hides_gates: Whether it is an export that has gates.
        is_thread_safe: Whether several attacks may call it at once.
        is_copy: Whether `call` runs a translation, which `run` must confirm.
        is_approximate: Whether the translation cannot round as the original does.
        has_own_detours: Whether it makes them itself, being outside the backend's graph.
    """

    shows_gates = hides_gates = is_thread_safe = is_copy = is_approximate = has_own_detours = False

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

    def own_detours(self, inputs: np.ndarray, query: Query) -> set[str] | None:
        """Those that apply to it, if it `has_own_detours`."""
        return None

    def softened_by(self, softness: float) -> contextlib.AbstractContextManager[None]:
        """Tells its own detours the softness for the calls within."""
        return contextlib.nullcontext()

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
    scores = backend.before_activation(outputs) if query.wants_scores else None
    return Answer(outputs) if scores is None else Answer(scores, True)


def digest_of(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()
