"""Multi steepest descent (Maini, Wong and Kolter, 2020)."""

from dataclasses import dataclass
from typing import cast

import keras
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import attacks, backend
from gbn_keras.attacks.apgd import LOWEST
from gbn_keras.attacks.losses import log_odds
from gbn_keras.backend import Tensor
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.max import highest_scoring
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class MSD(Method):
    """One attack, whose every step is the best of a projected step in each norm.

    It takes as many steps as the norm with the most. A random start is drawn in the first norm.

    Args:
        keep_highest: Whether to train on the step with the highest loss, as its authors do, and
            not on the last.
    """

    random_start: bool | float = False
    keep_highest: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attack != "pgd" or self.early_stop:
            raise InputError("MSD is its own attack. Leave out `attack` and `early_stop`.")

    def examples(self, step: Step) -> dict[str, Examples]:
        norms, seed = step.threat.norms, step.fresh_seed()
        problems = {norm: step.problem(norm) for norm in norms}
        movers = {norm: cast(attacks.PGD, self.training_attack(norm)) for norm in norms}

        def loss_at(point: Tensor) -> Tensor:
            return log_odds(step.logits(point), step.labels)

        def advance(loop: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            index, point, peak, peak_loss = loop
            gradient, _, _ = step.learner.climb(movers[norms[0]], problems[norms[0]], point)
            candidates = [
                movers[norm].moved(problems[norm], point, gradient, backend.fold_seed(seed, index))
                for norm in norms
            ]
            losses = list(map(loss_at, candidates))
            point, loss = highest_scoring(candidates, losses), ops.max(ops.stack(losses), axis=0)
            peak = highest_scoring([peak, point], [peak_loss, loss])
            return index + 1, point, peak, ops.maximum(peak_loss, loss)

        steps = max(map(self.steps_in, norms))
        start = movers[norms[0]].start(step.learner, problems[norms[0]], step.fresh_seed())
        first = (0, start, start, ops.zeros_like(start[:, 0]) + LOWEST)
        _, last, peak, _ = backend.while_loop(lambda loop: loop[0] < steps, advance, first)
        return {"msd": Examples(step.as_images(peak if self.keep_highest else last))}
