"""MAX (Tramèr and Boneh, 2019)."""

from dataclasses import dataclass

import keras
from keras import ops

from gbn_keras.backend import Tensor
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class MAX(Method):
    """Half clean, and half each example's attack with the highest loss."""

    def examples(self, step: Step) -> dict[str, Examples]:
        candidates = [step.attack(norm) for norm in step.threat.norms]
        worst = highest_scoring(candidates, [step.loss(step.logits(each)) for each in candidates])
        return {"clean": Examples(step.images), "worst": Examples(worst)}


def highest_scoring(candidates: list[Tensor], scores: list[Tensor]) -> Tensor:
    """For each example, the candidate whose score is highest."""
    best, best_score = candidates[0], scores[0]
    for candidate, score in zip(candidates[1:], scores[1:], strict=True):
        wins = ops.reshape(score > best_score, (-1, *[1] * (len(best.shape) - 1)))
        best, best_score = ops.where(wins, candidate, best), ops.maximum(score, best_score)
    return best
