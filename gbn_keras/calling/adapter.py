"""From images to logits as tensors, by the decisions of a `Caller`."""

import functools

import numpy as np
from keras import ops

from gbn_core.caller import Caller
from gbn_core.reading import SLACK
from gbn_core.source import in_pieces
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling.source import Answer, Query, TensorSource

# Of the largest output: how far a translation may be off, and one of a model that rounds.
COPY_TOLERANCE, APPROXIMATE_TOLERANCE = 1e-3, 0.1


class Adapter(Caller):
    source: TensorSource

    def logits(self, images: Tensor, training: bool = False, detour: str | None = None) -> Tensor:
        """Float32, for at least two classes."""
        if self.obstacle is not None:
            return self._logits_from_host(images)
        answer = self.source.call(
            self.inputs(images, ops), self.query(training)._replace(detour=detour)
        )
        logits = self.logits_of(answer)
        # Straight through, this correction would cancel the gradient.
        if self.source.is_approximate and detour in (None, "smoothed"):
            return logits + ops.stop_gradient(self._logits_from_host(images) - logits)
        return logits

    def query(self, training: bool = False) -> Query:
        return Query(self.output, self.reading.width, self._reaches_scores, training)

    def logits_of(self, answer: Answer) -> Tensor:
        values = ops.cast(answer.values, "float32")
        if tuple(values.shape[1:]) != (self.reading.width,):
            values = ops.reshape(values, (-1, self.reading.width))
        if not answer.are_scores:
            return self.reading.logits(values, ops)
        is_single = self.reading.width == 1
        return ops.concatenate([ops.zeros_like(values), values], axis=-1) if is_single else values

    def own_outputs(self, logits: Tensor) -> Tensor:
        """What the model returns where it has these logits, as `(batch, width)`."""
        returns = self.reading.returns
        if self.reading.width == 1:
            logits = logits[:, 1:] - logits[:, :1]
            if returns == "log-probabilities":
                return ops.log_sigmoid(logits)
        if returns != "probabilities":
            return logits
        return ops.softmax(logits) if self.reading.sums_to_one else ops.sigmoid(logits)

    @property
    def has_exact_logits(self) -> bool:
        """False if they are the logarithm of probabilities, which can underflow."""
        return self.reading.returns != "probabilities" or self._reaches_scores

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the model gives no gradients, if it gives none."""
        query = Query(self.output, self.reading.width)
        with backend.eagerly():
            found = self.source.gradient_obstacle(self.first_inputs(self.layout), query)
            return found or self.disagreement(self.probes)

    def disagreement(self, images: np.ndarray) -> str | None:
        """Compares a translation with the original."""
        if not self.source.is_copy:
            return None
        with backend.true_float32():
            expected = self.outputs(images)
            copied = self._compiled_answers(images, Query(self.output, self.reading.width))[0]
        gap = np.abs(copied - expected).max() / max(np.abs(expected).max(), 1e-30)
        if gap <= (APPROXIMATE_TOLERANCE if self.source.is_approximate else COPY_TOLERANCE):
            return None
        return f"its differentiable copy disagrees with it, by {gap:.2%}"

    @functools.cached_property
    def _reaches_scores(self) -> bool:
        if self.reading.returns != "probabilities" or self.obstacle is not None:
            return False
        with backend.eagerly():
            return self.ending in ("softmax", "sigmoid") and self._scores_fit(self.probes)

    def _scores_fit(self, images: np.ndarray) -> bool:
        query = Query(self.output, self.reading.width, wants_scores=True)
        scores, are_scores = self._compiled_answers(images, query)
        if not are_scores:
            return False
        # A softmax may run along another axis than that of the classes.
        rebuilt = ops.convert_to_numpy(self.own_outputs(self.logits_of(Answer(scores, True))))
        return np.allclose(rebuilt, self.outputs(images), atol=SLACK, equal_nan=True)

    def has_wrong_scores(self, images: np.ndarray) -> bool:
        """Probes can miss that, if the model gives them all one answer."""
        return self._reaches_scores and not self._scores_fit(images)

    def give_up_scores(self) -> None:
        self._reaches_scores = False

    def _compiled_answers(self, images: np.ndarray, query: Query) -> tuple[np.ndarray, bool]:
        kinds = []

        def values(batch: Tensor) -> Tensor:
            answer = self.source.call(self.inputs(batch, ops), query)
            kinds.append(answer.are_scores)
            return ops.reshape(ops.cast(answer.values, "float32"), (-1, query.width))

        compiled = backend.compile_function(values, self.source.variables)
        found = in_pieces(lambda x: ops.convert_to_numpy(compiled(x)), self.batch_size, images)
        return found, all(kinds)

    def _logits_from_host(self, images: Tensor) -> Tensor:
        return backend.call_host(self.predict_logits, images, self.reading.num_classes)

    def settle(self) -> None:
        """Makes the checks now that a first call would make, which may be inside a trace."""
        _ = self.obstacle, self._reaches_scores
