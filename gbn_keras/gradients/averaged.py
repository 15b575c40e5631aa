"""The gradient of a random model: expectation over transformation (Athalye et al., 2018)."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError, require_count
from gbn_keras.backend import Tensor
from gbn_keras.gradients.base import Classifier, Exact, Gradient, GradientResult, GraphModel, Loss


@dataclass(frozen=True)
class Averaged(Gradient):
    """EOT: the mean of another gradient over several passes of a random model."""

    gradient: Gradient = field(default_factory=Exact)
    samples: int = 8

    def __post_init__(self) -> None:
        if not isinstance(self.gradient, Gradient):
            raise InputError(f"`gradient` must be a kind of gradient; got {self.gradient!r}.")
        require_count("samples", self.samples)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.gradient.name

    @property
    def access(self) -> str:  # type: ignore[override]
        return self.gradient.access

    @property
    def passes(self) -> int:  # type: ignore[override]
        return self.samples * self.gradient.passes

    def __call__(
        self, classifier: Classifier, loss: Loss, points: np.ndarray, data: Any
    ) -> GradientResult:
        draws = self._draws(classifier, points)
        return _mean([self.gradient(classifier, loss, points, data) for _ in draws], np)

    def sampled_logits(self, classifier: Classifier, points: np.ndarray) -> np.ndarray:
        draws = self._draws(classifier, points)
        return np.concatenate([self.gradient.sampled_logits(classifier, points) for _ in draws], 1)

    def _draws(self, classifier: Classifier, points: np.ndarray) -> Iterator[None]:
        for _ in range(self.samples):
            if keras.backend.backend() == "jax" and classifier.variables:
                # A compiled call leaves the layers' seeds as they were, and this one moves them on.
                classifier.outputs(points[:1])
            yield

    def in_graph(
        self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any
    ) -> GradientResult:
        """This traces the model once for each sample, and a host loop only once."""
        found = [
            self.gradient.in_graph(classifier, loss, points, data) for _ in range(self.samples)
        ]
        return _mean(found, ops)

    def faded(self, share: Any) -> Self:
        return dataclasses.replace(self, gradient=self.gradient.faded(share))

    def obstacle(self, classifier: GraphModel) -> str | None:
        return self.gradient.obstacle(classifier)

    def applies_to(self, classifier: Classifier) -> bool:
        return self.gradient.applies_to(classifier)


def _mean(found: list[GradientResult], ops: Any) -> GradientResult:
    gradient, loss, logits, sampled = zip(*found, strict=True)
    count = len(found)
    return GradientResult(
        sum(gradient) / count, sum(loss) / count, sum(logits) / count, ops.concatenate(sampled, 1)
    )
