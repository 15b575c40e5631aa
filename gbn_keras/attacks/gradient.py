"""Attacks that are a start, a loss, a gradient and an update rule.

An evaluation steps them from Python. The model is then traced once for each kind of gradient,
whatever the rule, loss and norm, and each rule is compiled once for all models.
"""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from gbn_core.errors import require_choice
from gbn_keras import backend, gradients
from gbn_keras.attacks import objectives
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.best import Best, Trial, better
from gbn_keras.attacks.eight_bit import rounded
from gbn_keras.attacks.objectives import Aim, Objective
from gbn_keras.attacks.padding import as_numpy, filled, kernel_size
from gbn_keras.attacks.search import Batch, SearchAttack, Stretch
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.gradients import Averaged, Exact, Gradient
from gbn_keras.threat import Norm
from gbn_keras.threat.solvers import without_nan

_BY_NAME: dict[str, Gradient] = {
    kind.name: kind
    for kind in (
        Exact(),
        gradients.SoftenedActivations(),
        gradients.SoftenedGates(),
        gradients.StraightThrough(),
        gradients.SkipPreprocessing(),
        gradients.Surrogate(),
    )
} | {"averaged": Averaged()}


class Slope(NamedTuple):
    """What the model says of a point. After a forward pass alone, it has only the logits."""

    logits: Tensor  # the real model's
    gradient: Tensor = ()
    loss: Tensor = ()  # (batch, 1)


class Position(NamedTuple):
    """The state of a rule that remembers nothing."""

    point: Tensor


# A pure `rule(norm, problem, state, slope, settings, seed)` that returns the next state.
Rule = Callable[[type[Norm], Problem, Any, Slope, Any, Tensor], Any]


class Move(NamedTuple):
    """One step: the model is asked about `state.point`, which is judged, and a rule moves on."""

    rule: Rule
    settings: Any = ()  # numbers, which are data of the compiled rule
    needs_gradient: bool = True
    softening: float = 1.0  # the share of a softened gradient's softness that is in force


def _stay(norm: type[Norm], problem: Problem, state: Any, *_: Any) -> Any:
    return state


LAST_LOOK = Move(_stay, needs_gradient=False)


@dataclass(frozen=True, kw_only=True)
class GradientAttack(SearchAttack):
    """An attack that is handed the gradient of its `objective`.

    Args:
        steps: Gradient steps in one run.
        gradient: The kind to follow, from `gbn.gradients`, or its name. Whichever it is, only the
            real model's answer counts as a success.
    """

    steps: int = 100
    gradient: Gradient = Exact()  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "gradient", as_gradient(self.gradient))

    @abstractmethod
    def init(self, problem: Problem, origins: Tensor, seed: Tensor) -> Any:
        """The first state: a named tuple whose `point` the model is asked about next."""

    @abstractmethod
    def moves(self) -> Sequence[Move]:
        """One run of an evaluation."""

    def objective(self, problem: Problem) -> Objective:
        """The loss to raise."""
        return Objective(objectives.target_lead, Aim(problem.labels, problem.target))

    def gradient_for(self, problem: Problem, softening: float | Tensor) -> Gradient:
        """The gradient of one step. It may differ from row to row."""
        return self.gradient.faded(softening)

    @property
    def access(self) -> str:
        return self.gradient.access

    @property
    def samples_per_point(self) -> int:
        return self.gradient.samples if isinstance(self.gradient, Averaged) else 1

    def averaged(self, samples: int) -> Self:
        return dataclasses.replace(self, gradient=Averaged(single(self.gradient), samples))

    def _passes(self, move: Move) -> float:
        return self.gradient.passes if move.needs_gradient else self.samples_per_point

    @property
    def passes_per_run(self) -> float:
        return sum(map(self._passes, self.moves()))

    def state_size(self, count: int, pixels: int) -> int:
        return kernel_size(count, pixels)

    def sampled_logits(self, classifier: Classifier, points: np.ndarray) -> np.ndarray:
        return self.gradient.sampled_logits(classifier, points).swapaxes(0, 1)

    def first_state(
        self, classifier: Classifier, problem: Problem, origins: np.ndarray, seed: np.int32
    ) -> Any:
        return self.init(problem, ops.convert_to_tensor(origins), backend.fold_seed(seed, -1))

    def stretches(self, classifier: Classifier) -> Iterator[Stretch]:
        for index, move in enumerate(self.moves()):
            yield Stretch(
                functools.partial(self._step, classifier, move, index), self._passes(move)
            )

    def _step(
        self,
        classifier: Classifier,
        move: Move,
        index: int,
        batch: Batch,
        seen: Problem,
        seed: np.int32,
    ) -> Batch:
        points = as_numpy(batch.state.point)[: len(seen.labels)]
        if move.needs_gradient:
            loss, data = objectives.shared(self.objective(seen))
            found = self.gradient_for(seen, move.softening)(classifier, loss, points, data)
            slope = Slope(found.sampled_logits.swapaxes(0, 1), found.gradient, found.loss[:, None])
        else:
            slope = Slope(self.sampled_logits(classifier, points))
        instead: Trial | tuple[()] = ()
        if classifier.is_eight_bit:
            points = rounded(self.norm, seen.images, points, seen.radius)
            instead = Trial(points, self.sampled_logits(classifier, points))
        answers = filled((slope, instead), batch.problem.labels.shape[0])
        settings = keras.tree.map_structure(np.float32, move.settings)
        update = _compiled(move.rule, self.geometry, self.early_stop)
        return Batch(batch.problem, *update(batch, *answers, settings, seed, np.int32(index)))


def as_gradient(gradient: Gradient | str) -> Gradient:
    if isinstance(gradient, Gradient):
        return gradient
    require_choice("gradient", gradient, _BY_NAME)
    return _BY_NAME[gradient]


def single(gradient: Gradient) -> Gradient:
    """The gradient without any averaging."""
    return gradient.gradient if isinstance(gradient, Averaged) else gradient


def averaged_like(other: Gradient, gradient: Gradient) -> Gradient:
    return Averaged(gradient, other.samples) if isinstance(other, Averaged) else gradient


@functools.lru_cache(maxsize=128)
def _compiled(rule: Rule, norm: type[Norm], early_stop: bool) -> Callable[..., tuple[Any, Best]]:
    """Judges the state's point, or a trial instead of it, and applies the rule."""

    @backend.fused
    def update(
        batch: Batch, sampled: Slope, instead: Any, settings: Any, seed: Tensor, index: Tensor
    ) -> tuple[Any, Best]:
        problem, state, best = batch
        slope = sampled._replace(logits=ops.mean(sampled.logits, axis=1))
        if ops.is_tensor(slope.gradient):
            slope = slope._replace(gradient=without_nan(slope.gradient))
        best = better(
            norm, early_stop, problem, best, instead or Trial(state.point, sampled.logits)
        )
        return rule(norm, problem, state, slope, settings, backend.fold_seed(seed, index)), best

    return backend.compile_function(update)
