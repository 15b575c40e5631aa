"""MAX (Tramèr and Boneh, 2019)."""

from dataclasses import dataclass

import keras
from keras import ops

from gbn_core.errors import InputError, require_count
from gbn_keras.attacks.losses import margin
from gbn_keras.attacks.pgd import PGDFromSphere
from gbn_keras.backend import Tensor
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class MAX(Method):
    """Half clean, and half each example's attack with the highest loss.

    Args:
        clean: Whether the clean batch counts, as in the GBN paper. Maini et al. leave it out.
        l1_restarts: Further runs of PGD in l1, from noise. One that fools the model is kept.
    """

    clean: bool = True
    l1_restarts: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("l1_restarts", self.l1_restarts, minimum=0)
        if self.l1_restarts and self.attack != "pgd":
            raise InputError("`l1_restarts` is an option of PGD. Leave it out with another attack.")

    def examples(self, step: Step) -> dict[str, Examples]:
        candidates = [self._attacked(step, norm) for norm in step.threat.norms]
        worst = highest_scoring(candidates, [step.loss(step.logits(each)) for each in candidates])
        clean = {"clean": Examples(step.images)} if self.clean else {}
        return {**clean, "worst": Examples(worst)}

    def _attacked(self, step: Step, norm: str) -> Tensor:
        found = step.attack(norm)
        for _ in range(self.l1_restarts if norm == "l1" else 0):
            again = step.run(PGDFromSphere(**vars(self.training_attack(norm))))
            lead = margin(step.logits(again), step.labels)
            found = highest_scoring([found, again], [ops.zeros_like(lead), lead])
        return found


def highest_scoring(candidates: list[Tensor], scores: list[Tensor]) -> Tensor:
    """For each example, the candidate whose score is highest."""
    best, best_score = candidates[0], scores[0]
    for candidate, score in zip(candidates[1:], scores[1:], strict=True):
        wins = ops.reshape(score > best_score, (-1, *[1] * (len(best.shape) - 1)))
        best, best_score = ops.where(wins, candidate, best), ops.maximum(score, best_score)
    return best
