"""Gradients that keep the model's forward pass and change its backward pass.

This is BPDA (Athalye, Carlini and Wagner, 2018). `on_tensorflow` does it for what TensorFlow
traces, which includes ONNX files, and `on_torch` for PyTorch modules. `on_jax` only softens.
"""

import dataclasses
import functools
import importlib
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import keras

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.gradients.base import (
    Classifier,
    Gradient,
    GradientResult,
    GraphModel,
    Loss,
    objective,
    require_not_negative,
)


@dataclass(frozen=True)
class _OtherBackwardPass(Gradient):
    works_on_jax: ClassVar[bool] = False

    @abstractmethod
    def _through_trace(self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any) -> Any:
        """What `backend.input_gradient` returns for an `objective`."""

    def _objective(self, classifier: GraphModel, loss: Loss, data: Any) -> Any:
        return objective(functools.partial(classifier.logits, backward=self), loss, data)

    def in_graph(
        self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any
    ) -> GradientResult:
        self.require_possible(classifier)
        if classifier.has_own_backward:
            gradient, found = backend.input_gradient(
                self._objective(classifier, loss, data), points
            )
        elif not backend.is_tracing(points):
            raise InputError(f"The {self.name} gradient needs a graph. Leave out `run_eagerly`.")
        else:
            gradient, found = self._through_trace(classifier, loss, points, data)
        return GradientResult.of_one_pass(gradient, *found)

    def obstacle(self, classifier: GraphModel) -> str | None:
        is_known = keras.backend.backend() == "tensorflow" or classifier.has_own_backward
        lack = None if is_known or self.works_on_jax else "it needs the TensorFlow backend"
        return super().obstacle(classifier) or lack


@dataclass(frozen=True)
class SoftenedActivations(_OtherBackwardPass):
    """A unit that is off or saturated passes some gradient too.

    It softens ReLU, ReLU6, sigmoid, tanh, max pooling, and a clip, maximum or minimum of features.

    Args:
        softness: Each kink is spread over this share of its layer's mean absolute value.
    """

    softness: Any = 0.25

    name = "softened-activations"
    works_on_jax = True

    def __post_init__(self) -> None:
        require_not_negative("softness", self.softness)

    def faded(self, share: Any) -> Self:
        return dataclasses.replace(self, softness=self.softness * share)

    def _through_trace(self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any) -> Any:
        on_backend = importlib.import_module(f"gbn_keras.gradients.on_{keras.backend.backend()}")

        def logits(at: Tensor) -> Tensor:
            with on_backend.softening():
                return classifier.logits(at, backward=self)

        return on_backend.softened(objective(logits, loss, data), points, self.softness)


@dataclass(frozen=True)
class StraightThrough(_OtherBackwardPass):
    """BPDA: takes each rounding, threshold or stopped gradient for the identity."""

    name = "straight-through"

    def applies_to(self, classifier: Classifier) -> bool:
        return super().applies_to(classifier) and self.name in classifier.hidden_gradients()

    def _through_trace(self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any) -> Any:
        from gbn_keras.gradients import on_tensorflow

        return on_tensorflow.straight_through(self._objective(classifier, loss, data), points)


@dataclass(frozen=True)
class SkipPreprocessing(_OtherBackwardPass):
    """Takes all that turns the image into another, before the first layer, for the identity."""

    name = "skip-preprocessing"

    def applies_to(self, classifier: Classifier) -> bool:
        return super().applies_to(classifier) and self.name in classifier.hidden_gradients()

    def _through_trace(self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any) -> Any:
        from gbn_keras.gradients import on_tensorflow

        function = self._objective(classifier, loss, data)
        return on_tensorflow.skip_preprocessing(function, points, classifier.image_shape)
