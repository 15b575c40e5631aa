"""TRADES (Zhang et al., 2019)."""

from dataclasses import dataclass

import keras

from gbn_core.errors import InputError
from gbn_keras.attacks.losses import divergence
from gbn_keras.backend import Tensor
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class TRADES(Method):
    """The clean loss plus `beta * KL(clean prediction || adversarial prediction)`.

    The attack raises that same divergence. With several norms, their divergences are averaged.

    Args:
        beta: The paper's 1 / lambda.
    """

    beta: float = 3.0
    random_start: bool | float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attack == "shrinking-pgd":
            raise InputError("TRADES raises a divergence, which that attack cannot. Use PGD.")
        if not self.random_start:
            raise InputError("TRADES needs `random_start`: its loss is flat at the clean image.")

    def examples(self, step: Step) -> dict[str, Examples]:
        clean = step.logits(step.images)
        attacked = {
            norm: Examples(step.attack(norm, loss=lambda logits, _: divergence(clean, logits)))
            for norm in step.threat.norms
        }
        return {"clean": Examples(step.images), **attacked}

    def loss(self, step: Step, logits: dict[str, Tensor]) -> Tensor:
        norms = step.threat.norms
        drift = sum(divergence(logits["clean"], logits[norm]) for norm in norms) / len(norms)
        return step.loss(logits["clean"]) + self.beta * drift
