"""Multi steepest descent (Maini, Wong and Kolter, 2020)."""

from dataclasses import dataclass
from typing import cast

import keras

from gbn_core.errors import InputError
from gbn_keras import attacks, backend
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
    """

    random_start: bool | float = False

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

        def advance(loop: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            index, point = loop
            gradient, _, _ = step.learner.climb(movers[norms[0]], problems[norms[0]], point)
            candidates = [
                movers[norm].moved(problems[norm], point, gradient, backend.fold_seed(seed, index))
                for norm in norms
            ]
            return index + 1, highest_scoring(candidates, list(map(loss_at, candidates)))

        steps = max(map(self.steps_in, norms))
        start = movers[norms[0]].start(step.learner, problems[norms[0]], step.fresh_seed())
        _, point = backend.while_loop(lambda loop: loop[0] < steps, advance, (0, start))
        return {"msd": Examples(step.as_images(point))}
