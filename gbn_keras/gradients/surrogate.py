"""The gradient of a transfer attack."""

from dataclasses import dataclass
from typing import Any

from gbn_keras.backend import Tensor
from gbn_keras.gradients.base import (
    Exact,
    Gradient,
    GradientResult,
    GraphModel,
    Loss,
    real_logits,
)


@dataclass(frozen=True)
class Surrogate(Gradient):
    """The exact gradient of `classifier.surrogate`. The model itself is only queried."""

    name = "surrogate"
    access = "transfer"
    passes = 4

    def in_graph(
        self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any
    ) -> GradientResult:
        self.require_possible(classifier)
        assert classifier.surrogate is not None
        borrowed = Exact().in_graph(classifier.surrogate, loss, points, data)
        return GradientResult.of_one_pass(
            borrowed.gradient, borrowed.loss, real_logits(classifier, points)
        )

    def obstacle(self, classifier: GraphModel) -> str | None:
        return "no surrogate was given" if classifier.surrogate is None else None
