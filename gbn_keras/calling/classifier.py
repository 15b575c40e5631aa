"""A classifier as attacks see it: flattened images in, float32 logits out."""

import copy
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_core.caller import BATCH_SIZE
from gbn_core.source import in_pieces
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling.adapter import Adapter
from gbn_keras.calling.keras_model import KerasSource
from gbn_keras.calling.working_copy import WorkingCopy, are_alike
from gbn_keras.calling.wrapped import parts_of
from gbn_keras.gradients.ascent import ascent
from gbn_keras.layers.inspection import gated_layers
from gbn_keras.layers.routing import routing

MOST_COMPILED_FUNCTIONS = 128
COMPARED_IMAGES = 64
# Two float32 levels can lie this much further apart than their exact values.
LEVEL_ROUNDING = 2e-7

_choosing = threading.Lock()


class Classifier:
    """Stands for a classifier, which the caller keeps alive.

    Attributes:
        real: Calls the real model, uncompiled. It shares nothing with the attacks' traces.
        attacked: Calls what the attacks follow, which may be a copy.
        num_domains: Branches in its gated layers, or 0 if it has none that can be reached.
        is_eight_bit: Whether only points of whole levels count.
        votes: The passes whose commonest answer is the model's.
        surrogate: Another model, whose gradients an attack may borrow.
    """

    is_eight_bit, votes = False, 1
    surrogate: "Classifier | None" = None

    def __init__(self, classifier: Any, image_shape: tuple[int, ...], batch_size: int) -> None:
        self.image_shape = image_shape
        self._facts: dict[str, Any] = {}
        self._compiled: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self.real = Adapter(*parts_of(classifier), image_shape, batch_size)
        self.real.settle()
        self.attacked, self._working_copy = copy.copy(self.real), None
        self.probes = self.real.probes.reshape(len(self.real.probes), -1)
        self.num_classes = self.real.reading.num_classes
        if isinstance(source := self.real.source, KerasSource):
            self._working_copy = WorkingCopy(source, self.real.first_inputs(self.real.layout))
            self.real.source = self._working_copy.judged
            self.attacked.source = self._working_copy.attacked
        with routing() as seen:
            self.real_outputs(self.probes[:1])
        gates = seen.gate_logits if source.shows_gates and self.is_differentiable else []
        self.num_domains = max((gate.shape[-1] for gate in gates), default=0)
        # Traced now, it is at least as old as any other trace when `is_stale` asks it.
        self.predict_logits(self.probes[:1])

    @property
    def batch_size(self) -> int:
        """The most images that the model is given at once."""
        return self.real.batch_size

    @property
    def is_differentiable(self) -> bool:
        return self.attacked.obstacle is None

    @property
    def is_thread_safe(self) -> bool:
        return self.real.source.is_thread_safe and (
            not self.surrogate or self.surrogate.is_thread_safe
        )

    def allowed(self, radius: float) -> float:
        return radius + LEVEL_ROUNDING * self.is_eight_bit

    def detours(self) -> tuple[str, ...]:
        """The guides that would go around something that hides the model's gradient."""
        if "detours" not in self._facts:
            found = self.attacked.source.own_detours(
                self.real.first_inputs(self.real.layout), self.attacked.query()
            )
            if found is None:
                found = backend.hidden_gradients(
                    lambda x: self.logits(x, "past-front"), self.image_shape
                )
            self._facts["detours"] = tuple(sorted(found, reverse=True))
        return self._facts["detours"]

    def limited_to(self, batch_size: int) -> "Classifier":
        """The same victim and compiled functions, under another `batch_size`."""
        limited = copy.copy(self)
        limited.real = copy.copy(self.real)
        limited.real.batch_size = batch_size
        return limited

    def confirm_copy(self, images: np.ndarray) -> None:
        """Gives up a translation, or logits behind an activation, that these images contradict."""
        checker = copy.copy(self.attacked)
        checker.batch_size = self.batch_size
        if self.is_differentiable and (found := checker.disagreement(images[:COMPARED_IMAGES])):
            self.attacked.obstacle = found
            self._compiled.clear()
        elif self.is_differentiable and checker.has_wrong_scores(images[:COMPARED_IMAGES]):
            self.attacked.give_up_scores()
            self.real.give_up_scores()
            self._compiled.clear()

    def is_stale(self) -> bool:
        """Whether the classifier has changed in a way that its traces have not followed."""
        if self._working_copy is not None and not self._working_copy.follow():
            return True
        if not self.real.source.shows_gates:  # Other frameworks' models are never in a trace.
            return False
        traced = self.attacked.own_outputs(self.predict_logits(self.probes[5:7]))
        return not are_alike(ops.convert_to_numpy(traced), self.real_outputs(self.probes[5:7]))

    def logits(self, images: Tensor, detour: str | None = None) -> Tensor:
        """`detour` names the backward pass that they are meant for."""
        with backend.prepared_for(detour):
            return self.attacked.logits(ops.reshape(images, (-1, *self.image_shape)), detour=detour)

    def climb(self, attack: Any, problem: Any, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return ascent(lambda at: attack.objective(self, problem, at), point)

    def predict_logits(self, images: np.ndarray) -> np.ndarray:
        return self.in_batches("logits", self.logits, images)

    def real_outputs(self, images: np.ndarray) -> np.ndarray:
        return self.real.outputs(images.reshape(-1, *self.image_shape))

    def decisions(self, images: np.ndarray) -> np.ndarray:
        """The class that the real model gives each image; -1 where its output is not finite."""
        if self.votes == 1:
            return self._answers(images)
        answers = np.stack([self._answers(images) for _ in range(self.votes)], axis=1)
        return np.array([np.bincount(row + 1).argmax() - 1 for row in answers], "int32")

    def _answers(self, images: np.ndarray) -> np.ndarray:
        reading, outputs = self.real.reading, self.real_outputs(images)
        classes = reading.classes(outputs)
        is_tied = (outputs == outputs.max(1, keepdims=True)).sum(1) > 1
        if reading.returns == "probabilities" and not reading.sums_to_one and is_tied.any():
            # Saturated sigmoids tie at 1, and would hide every attack on their logits.
            classes[is_tied] = self.predict_logits(images[is_tied]).argmax(1)
        return classes

    def compiled(self, key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, compiled once for each `key`, which must cover all that it closes over."""
        with _choosing:
            if key not in self._compiled:
                self._compiled[key] = backend.compile_function(
                    function, self.attacked.source.variables
                )
                if len(self._compiled) > MOST_COMPILED_FUNCTIONS:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(key)
            return self._compiled[key]

    def in_batches(
        self, key: Hashable, function: Callable[..., Tensor], *arrays: np.ndarray
    ) -> np.ndarray:
        run = self.compiled(key, function)
        return in_pieces(lambda *rows: ops.convert_to_numpy(run(*rows)), self.batch_size, *arrays)


_victims: "weakref.WeakKeyDictionary[Any, tuple[Hashable, Classifier]]" = (
    weakref.WeakKeyDictionary()
)


def victim_of(
    classifier: Any, image_shape: tuple[int, ...], batch_size: int = BATCH_SIZE
) -> Classifier:
    """The classifier's victim, whose compiled attacks last as long as the classifier does."""

    def structure() -> Hashable:
        """What can change without showing on a probe."""
        if not isinstance(classifier, keras.Layer):
            return image_shape
        gatings = tuple(layer.gating for layer in gated_layers(classifier))
        return image_shape, gatings, tuple(map(id, classifier.variables))

    known, victim = _victims.get(classifier, (None, None))
    if victim is None or known != structure() or victim.limited_to(batch_size).is_stale():
        victim = Classifier(classifier, image_shape, batch_size)
        _victims[classifier] = structure(), victim
    return victim.limited_to(batch_size)
