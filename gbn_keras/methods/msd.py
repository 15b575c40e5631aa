"""Multi steepest descent (Maini, Wong and Kolter, 2020)."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import keras
from keras import ops

from gbn_core.errors import InputError
from gbn_keras.attacks import PGD
from gbn_keras.attacks.apgd import LOWEST
from gbn_keras.attacks.ascent import AscentAttack
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.gradient import Update
from gbn_keras.attacks.losses import log_odds
from gbn_keras.attacks.pgd import PGDState, projected_step
from gbn_keras.backend import Tensor
from gbn_keras.gradients import GradientResult
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.max import highest_scoring
from gbn_keras.methods.step import Step
from gbn_keras.threat import Norm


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
        in_each_norm = tuple(cast(PGD, self.training_attack(norm)) for norm in step.threat.norms)
        attack = _SteepestOfAll(
            step.threat.norms[0],
            0,
            steps=max(each.steps for each in in_each_norm),
            in_each_norm=in_each_norm,
            step=step,
            keep_highest=self.keep_highest,
        )
        return {"msd": Examples(step.run(attack))}


class _Path(NamedTuple):
    point: Tensor
    peak: Tensor
    peak_loss: Tensor


@dataclass(frozen=True, kw_only=True)
class _SteepestOfAll(AscentAttack):
    in_each_norm: tuple[PGD, ...]
    step: Step
    keep_highest: bool

    def init(self, problem: Problem, origins: Tensor, seed: Tensor) -> _Path:
        point = self.in_each_norm[0].init(problem, origins, seed).point
        return _Path(point, point, ops.zeros_like(point[:, 0]) + LOWEST)

    def schedule(self) -> list[Update]:
        return [Update(self._best_step, [each.size for each in self.in_each_norm])] * self.steps

    def result(self, state: _Path) -> Tensor:
        return state.peak if self.keep_highest else state.point

    def _best_step(
        self,
        norm: type[Norm],
        problem: Problem,
        path: _Path,
        result: GradientResult,
        sizes: Any,
        seed: Tensor,
    ) -> _Path:
        here = PGDState(path.point)
        candidates = [
            projected_step(
                each.geometry, self.step.problem(each.norm), here, result, size, seed
            ).point
            for each, size in zip(self.in_each_norm, sizes, strict=True)
        ]
        losses = [log_odds(self.step.logits(each), problem.labels) for each in candidates]
        point, loss = highest_scoring(candidates, losses), ops.max(ops.stack(losses), axis=0)
        peak = highest_scoring([path.peak, point], [path.peak_loss, loss])
        return _Path(point, peak, ops.maximum(path.peak_loss, loss))
