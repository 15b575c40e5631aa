"""Attacks that are a start, a loss, a gradient and an update rule.

An evaluation steps them from Python. The model is then traced once for each kind of gradient,
whatever the rule, loss and norm, and each rule is compiled once for all models. Only a long run on
a model of few layers is looped inside a graph, since there a call from Python costs more than the
model does, and another trace costs little.
"""

import dataclasses
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from gbn_core.errors import require_choice
from gbn_keras import backend, gradients
from gbn_keras.attacks import losses, objectives
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.best import Best, Trial, better
from gbn_keras.attacks.eight_bit import rounded
from gbn_keras.attacks.objectives import Aim, Objective
from gbn_keras.attacks.padding import as_numpy, filled, kernel_size
from gbn_keras.attacks.search import Batch, SearchAttack, Stretch, in_stretches
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.gradients import Averaged, Exact, Gradient
from gbn_keras.threat import Norm
from gbn_keras.threat.solvers import without_nan

# A run of at least this many like steps, on a model of at most this many variables, is compiled.
LONG_RUN, FEW_VARIABLES = 50, 40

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

    # Whether a run ends, and its passes are counted, at the very step that breaks the image.
    is_stepwise: ClassVar[bool] = False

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
        first = 0
        for _, group in itertools.groupby(self.moves(), lambda move: move.rule):
            moves = list(group)
            passes = self._passes(moves[0])
            if self._pays_to_compile(classifier, moves):
                for begin, end in in_stretches(len(moves)):
                    steps = functools.partial(
                        self._steps, classifier, moves[begin:end], first + begin
                    )
                    yield Stretch(steps, (end - begin) * passes)
            else:
                for index, move in enumerate(moves, first):
                    yield Stretch(functools.partial(self._step, classifier, move, index), passes)
            first += len(moves)

    def _pays_to_compile(self, classifier: Classifier, moves: list[Move]) -> bool:
        is_plain = self.gradient == Exact() and moves[0].needs_gradient
        is_plain &= not (classifier.is_eight_bit or self.is_stepwise)
        return (
            is_plain and len(moves) >= LONG_RUN and 0 < len(classifier.variables) <= FEW_VARIABLES
        )

    def _steps(
        self,
        classifier: Classifier,
        moves: list[Move],
        first: int,
        batch: Batch,
        seen: Problem,
        seed: np.int32,
    ) -> Batch:
        """`_step` for each of the moves, in one call."""
        loss, data = self.objective(seen)
        update = _update(moves[0].rule, self.geometry, self.early_stop)

        def steps(batch: Batch, data: Any, table: Any, seed: Tensor, first: Tensor) -> Any:
            shown = ops.shape(keras.tree.flatten(data)[0])[0]
            rows = ops.mod(ops.arange(ops.shape(batch.problem.labels)[0], dtype="int32"), shown)

            def step(loop: tuple[Tensor, Any, Best]) -> tuple[Tensor, Any, Best]:
                index, state, best = loop
                found = Exact().in_graph(classifier, loss, state.point[:shown], data)
                parts = found.logits[:, None], found.gradient, found.loss[:, None]
                slope = Slope(*(ops.take(each, rows, axis=0) for each in parts))
                now, settings = Batch(batch.problem, state, best), row_of(table, index)[0]
                return index + 1, *update(now, slope, (), settings, seed, first + index)

            count, start = ops.shape(table[1])[0], (0, batch.state, batch.best)
            return backend.while_loop(lambda loop: loop[0] < count, step, start)[1:]

        compiled = classifier.compiled((update, loss), steps)
        return Batch(batch.problem, *compiled(batch, data, as_table(moves), seed, np.int32(first)))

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
        update = _compiled(_update(move.rule, self.geometry, self.early_stop))
        return Batch(batch.problem, *update(batch, *answers, settings, seed, np.int32(index)))


def as_table(moves: Sequence[Move]) -> tuple[Any, np.ndarray]:
    """The moves' settings and softening, as columns that a loop in a graph can read."""
    rows = [(move.settings, move.softening) for move in moves]
    return keras.tree.map_structure(lambda *column: np.array(column, "float32"), *rows)


def row_of(table: Any, index: Tensor) -> Any:
    return keras.tree.map_structure(lambda column: ops.take(column, index), table)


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


def _least_fooled(sampled: Tensor, labels: Tensor) -> Tensor:
    """A rule that stops at the boundary must cross it in every pass of a random model."""
    least, *others = ops.unstack(sampled, axis=1)
    for logits in others:
        is_less = losses.margin(logits, labels) < losses.margin(least, labels)
        least = ops.where(is_less[:, None], logits, least)
    return least


@functools.lru_cache(maxsize=128)
def _update(rule: Rule, norm: type[Norm], early_stop: bool) -> Callable[..., tuple[Any, Best]]:
    """Judges the state's point, or a trial instead of it, and applies the rule."""

    @backend.fused
    def update(
        batch: Batch, sampled: Slope, instead: Any, settings: Any, seed: Tensor, index: Tensor
    ) -> tuple[Any, Best]:
        problem, state, best = batch
        slope = sampled._replace(logits=_least_fooled(sampled.logits, problem.labels))
        if ops.is_tensor(slope.gradient):
            slope = slope._replace(gradient=without_nan(slope.gradient))
        best = better(
            norm, early_stop, problem, best, instead or Trial(state.point, sampled.logits)
        )
        return rule(norm, problem, state, slope, settings, backend.fold_seed(seed, index)), best

    return update


_compiled = functools.lru_cache(maxsize=128)(backend.compile_function)
