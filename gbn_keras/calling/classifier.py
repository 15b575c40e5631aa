"""The one object that stands for a model wherever it is attacked, trained or exported."""

import dataclasses
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Literal, Self

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_core.output_type import SLACK
from gbn_core.predictor import BATCH_SIZE, Predictor
from gbn_core.preprocessing import Preprocessing
from gbn_core.source import in_batches
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling.keras_model import KerasSource
from gbn_keras.calling.source import (
    COPY_TOLERANCE,
    Answer,
    Query,
    TensorSource,
    answer_from,
    relative_gap,
)
from gbn_keras.gradients import Gradient, SkipPreprocessing, SoftenedActivations
from gbn_keras.layers.routing import routing

MOST_TRACES = 128
COMPARED_IMAGES, RECHECKED_IMAGES = 64, 8
# Of the largest output: how far a translation may be off, and one of a model that rounds.
TRANSLATION_TOLERANCE, APPROXIMATE_TOLERANCE = 1e-3, 0.1
# A probability of 0 or 1 gives a logit beyond this.
LOST_LOGIT = 80.0
# Two float32 levels can lie this much further apart than their exact values.
LEVEL_ROUNDING = 2e-7


class _Traces:
    """What was compiled for a model, or read from a trace of it. The least used go first."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = make()
            self._kept.move_to_end(key)
            if len(self._kept) > MOST_TRACES:
                self._kept.popitem(last=False)
            return self._kept[key]


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier(Predictor):
    """A model from images in [0, 1], channels-last or flattened, to float32 logits.

    `built` makes one. `outputs` and `decisions` call the real model, uncompiled, and so share
    nothing with the traces that attacks follow.

    Attributes:
        rewritten: What traces call in place of `source`, if there is a faster form.
        is_copyable: Whether a training step may call rewritten copies of it.
        obstacle: Why the model gives no gradients, if it gives none.
        reaches_scores: Whether the logits are read from before a final softmax or sigmoid.
        is_eight_bit: Whether only points of whole levels count.
        votes: The passes whose commonest answer is the model's.
        surrogate: Another model, whose gradients an attack may borrow.
    """

    source: TensorSource
    rewritten: TensorSource | None = None
    is_copyable: bool = True
    obstacle: str | None = None
    reaches_scores: bool = False
    num_domains: int = 0  # in its gated layers; 0 if it has none that can be reached
    is_eight_bit: bool = False
    votes: int = 1
    surrogate: "Classifier | None" = None
    traces: _Traces = dataclasses.field(default_factory=_Traces, repr=False)

    @classmethod
    def built(
        cls,
        source: TensorSource,
        preprocessing: Preprocessing,
        image_shape: tuple[int, ...],
        form: Literal["own", "float32", "fast"] = "own",
        batch_size: int = BATCH_SIZE,
    ) -> Self:
        """The model in its own precision, in float32, or in float32 and rewritten for attacks."""
        # The probes come first, since they build a model that was never called.
        found = cls.of(source, preprocessing, image_shape, batch_size)
        if form != "own":
            found = found.in_float32()
        if form == "fast" and found.source.agrees_with(fast := source.fast(), found.first_inputs()):
            found = dataclasses.replace(found, rewritten=fast)
        return dataclasses.replace(found, is_eight_bit=source.takes_bytes).checked()

    def checked(self) -> Self:
        """With what the probes show of its gradients, its scores and its gates."""
        with backend.eagerly():
            query = Query(self.output, self.output_type.width)
            obstacle = self._traced.gradient_obstacle(self.first_inputs(), query)
            with routing() as seen:
                if self.source.shows_gates and obstacle is None:
                    self.source.call(ops.convert_to_tensor(self.first_inputs()), query)
            return dataclasses.replace(
                self,
                obstacle=obstacle,
                reaches_scores=self.output_type.is_activation and obstacle is None,
                num_domains=max((gate.shape[-1] for gate in seen.gate_logits), default=0),
            ).checked_on(self.probes)

    def checked_on(self, images: np.ndarray) -> Self:
        """Without a translation, or scores behind an activation, that the first images contradict.

        Probes can miss that, if the model gives them all one answer.
        """
        images = images[:COMPARED_IMAGES]
        if self.obstacle is None and (obstacle := self._disagreement(images)):
            return dataclasses.replace(self, obstacle=obstacle, reaches_scores=False, num_domains=0)
        if self.reaches_scores and not self._scores_fit(images):
            return dataclasses.replace(self, reaches_scores=False)
        return self

    def in_float32(self, source: TensorSource | None = None) -> Self:
        """Calling its source, or that model as it is now, without mixed precision."""
        exact = (source or self.source).in_float32(self.first_inputs())
        return dataclasses.replace(self, source=exact)

    def still_computes(self, source: TensorSource, images: np.ndarray) -> bool:
        """Whether its trace gives the first images what `source` gives them now."""
        now, images = self.in_float32(source), images[:RECHECKED_IMAGES]
        with backend.true_float32():
            expected, answer = now.outputs(images), self._answers(images, self.reaches_scores)
        found = self.own_outputs(self._logits_from(answer, np)) if answer.are_scores else answer[0]
        return relative_gap(ops.convert_to_numpy(found), expected) <= COPY_TOLERANCE

    def replace(self, **changes: Any) -> Self:
        """With another `batch_size`, `votes`, `is_eight_bit` or `surrogate`."""
        surrogate = changes.get("surrogate", self.surrogate)
        if surrogate is not None and surrogate is not self.surrogate:
            if not surrogate.is_differentiable:
                raise InputError(f"The surrogate gives no gradients: {surrogate.obstacle}.")
            if surrogate.num_classes != self.num_classes:
                raise InputError(
                    f"The surrogate has {surrogate.num_classes} classes, and the model has "
                    f"{self.num_classes}."
                )
            # A trace may hold the surrogate.
            changes["traces"] = _Traces()
        return dataclasses.replace(self, **changes)

    def through(self, model: keras.Model) -> Self:
        """The same classifier, calling a rewritten copy of its Keras model."""
        source = KerasSource(model)
        return dataclasses.replace(self, source=source, rewritten=None, traces=_Traces())

    @property
    def _traced(self) -> TensorSource:
        return self.rewritten or self.source

    @property
    def variables(self) -> list[keras.Variable]:
        """All that a trace may read."""
        found = self._traced.variables + (self.surrogate.variables if self.surrogate else [])
        return list({id(each): each for each in found}.values())

    @property
    def is_differentiable(self) -> bool:
        return self.obstacle is None

    @property
    def has_own_backward(self) -> bool:
        return self.source.has_own_backward

    @property
    def has_exact_logits(self) -> bool:
        """False if they are the logarithm of probabilities, which can underflow."""
        return self.output_type.returns != "probabilities" or self.reaches_scores

    @property
    def is_thread_safe(self) -> bool:
        return self.source.is_thread_safe and (not self.surrogate or self.surrogate.is_thread_safe)

    def allowed(self, radius: float) -> float:
        """The greatest distance at which an example counts as within `radius`."""
        return radius + LEVEL_ROUNDING if self.is_eight_bit else radius

    def decisions(self, images: np.ndarray) -> np.ndarray:
        """The class that the real model gives each image; -1 where its output is not finite."""
        if self.votes == 1:
            return self._classes(images)
        classes = np.stack([self._classes(images) for _ in range(self.votes)], axis=1)
        return np.array([np.bincount(row + 1).argmax() - 1 for row in classes], "int32")

    def _classes(self, images: np.ndarray) -> np.ndarray:
        kind, outputs = self.output_type, self.outputs(images)
        classes = kind.classes(outputs)
        is_tied = (outputs == outputs.max(1, keepdims=True)).sum(1) > 1
        if kind.returns == "probabilities" and not kind.sums_to_one and is_tied.any():
            # Saturated sigmoids tie at 1, and would hide every attack on their logits.
            classes[is_tied] = self.predict_logits(images[is_tied]).argmax(1)
        return classes

    def predict_logits(self, images: np.ndarray) -> np.ndarray:
        """What `logits` gives, compiled."""
        if self.source.is_approximate and self.reaches_scores:
            return self.in_batches("logits", self.logits, images.reshape(len(images), -1))
        if self.obstacle is not None or self.source.is_approximate:
            return super().predict_logits(images)
        return self._logits_from(self._answers(images, self.reaches_scores), np)

    def logits(
        self, images: Tensor, training: bool = False, backward: Gradient | None = None
    ) -> Tensor:
        """For at least two classes. `backward` is the backward pass that they are meant for."""
        if self.obstacle is not None:
            return self._logits_from_host(images)
        query = Query(self.output, self.output_type.width, self.reaches_scores, training, backward)
        logits = self._logits_from(self._answer(images, query), ops)
        # The other backward passes would go through this correction, and it would cancel them.
        if self.source.is_approximate and isinstance(backward, SoftenedActivations | None):
            return logits + ops.stop_gradient(self._real_logits(images, logits) - logits)
        return logits

    def logits_of(self, outputs: Tensor) -> Tensor:
        """From what its Keras model returned to someone else."""
        query = Query(self.output, self.output_type.width, self.reaches_scores)
        return self._logits_from(self._as_rows(answer_from(outputs, query)), ops)

    def own_outputs(self, logits: Tensor) -> Tensor:
        """What the model returns where it has these logits, as `(batch, width)`."""
        kind = self.output_type
        if kind.width == 1:
            logits = logits[:, 1:] - logits[:, :1]
            if kind.returns == "log-probabilities":
                return ops.log_sigmoid(logits)
        if kind.returns != "probabilities":
            return logits
        return ops.softmax(logits) if kind.sums_to_one else ops.sigmoid(logits)

    def hidden_gradients(self) -> set[str]:
        """The names of the gradients that would go around something in the model."""

        def find() -> set[str]:
            if self.source.has_own_backward:
                query = Query(self.output, self.output_type.width, self.reaches_scores)
                return self.source.hidden_gradients(self.first_inputs(), query)
            from gbn_keras.gradients import on_tensorflow

            logits = functools.partial(self.logits, backward=SkipPreprocessing())
            return on_tensorflow.hidden_gradients(logits, self.image_shape)

        return self.traces.get(("hidden gradients", self.reaches_scores), find)

    def compiled(self, key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, compiled once for each `key`, which must cover all that it closes over."""
        return self.traces.get(
            (key, self.is_differentiable, self.reaches_scores),
            lambda: backend.compile_function(function, self.variables),
        )

    def in_batches(
        self, key: Hashable, function: Callable[..., Tensor], *arrays: np.ndarray
    ) -> np.ndarray:
        run = self.compiled(key, function)
        return in_batches(lambda *rows: ops.convert_to_numpy(run(*rows)), self.batch_size, *arrays)

    def _answer(self, images: Tensor, query: Query) -> Answer:
        return self._as_rows(self._traced.call(self.inputs(images, ops), query))

    def _as_rows(self, answer: Answer) -> Answer:
        values, width = ops.cast(answer.values, "float32"), self.output_type.width
        is_rows = tuple(values.shape[1:]) == (width,)
        return answer._replace(values=values if is_rows else ops.reshape(values, (-1, width)))

    def _answers(self, images: np.ndarray, wants_scores: bool) -> Answer:
        """Compiled. The checks and `predict_logits` share its trace."""
        query = Query(self.output, self.output_type.width, wants_scores)
        run = self.compiled(("answers", wants_scores), lambda batch: self._answer(batch, query))
        are_scores = []

        def values(batch: np.ndarray) -> np.ndarray:
            answer = run(batch.reshape(len(batch), -1))
            are_scores.append(bool(answer.are_scores))
            return ops.convert_to_numpy(answer.values)

        return Answer(in_batches(values, self.batch_size, images), all(are_scores))

    def _logits_from(self, answer: Answer, ops: Any) -> Tensor:
        kind = self.output_type
        if answer.are_scores:
            kind = dataclasses.replace(kind, returns="logits")
        return kind.logits(answer.values, ops)

    def _logits_from_host(self, images: Tensor) -> Tensor:
        return backend.call_host(super().predict_logits, images, self.num_classes)

    def _real_logits(self, images: Tensor, translated: Tensor) -> Tensor:
        """Where the model rounds a probability to 0 or 1, only the translation tells the logit."""
        real, kind = self._logits_from_host(images), self.output_type
        if not self.reaches_scores:
            return real
        own = ops.log_softmax(translated) if kind.sums_to_one or kind.width == 1 else translated
        return ops.where(ops.abs(real) > LOST_LOGIT, own, real)

    def _disagreement(self, images: np.ndarray) -> str | None:
        """Compares a translation with the original."""
        if not self.source.is_translation:
            return None
        with backend.true_float32():
            expected, found = self.outputs(images), self._answers(images, False).values
        gap = relative_gap(found, expected)
        if gap <= (APPROXIMATE_TOLERANCE if self.source.is_approximate else TRANSLATION_TOLERANCE):
            return None
        if self.source.is_approximate:
            # In a deep model one other rounding sets off the rest, as does noise of one level.
            noise = np.random.default_rng(0).uniform(-1 / 255, 1 / 255, images.shape)
            nudged = self.outputs(np.clip(images + noise, 0, 1).astype("float32"))
            if gap <= 2 * relative_gap(nudged, expected):
                return None
        return f"its differentiable copy disagrees with it, by {gap:.2%}"

    def _scores_fit(self, images: np.ndarray) -> bool:
        answer = self._answers(images, True)
        if not answer.are_scores:
            return False
        # A softmax may run along another axis than that of the classes.
        rebuilt = ops.convert_to_numpy(self.own_outputs(self._logits_from(answer, np)))
        is_rough = self.source.is_approximate
        expected = self._answers(images, False).values if is_rough else self.outputs(images)
        return np.allclose(rebuilt, expected, atol=SLACK, equal_nan=True)
