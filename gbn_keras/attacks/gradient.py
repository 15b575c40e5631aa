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
from gbn_keras.attacks.objectives import Objective, Targets
from gbn_keras.attacks.padding import as_numpy, filled, kernel_size
from gbn_keras.attacks.search import Batch, Chunk, SearchAttack, in_chunks
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.gradients import Averaged, Exact, Gradient, GradientResult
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


# A pure `rule(norm, problem, state, result, settings, seed)` that returns the next state.
Rule = Callable[[type[Norm], Problem, Any, GradientResult, Any, Tensor], Any]


class Update(NamedTuple):
    """One step: the model is asked about `state.point`, which is checked, and a rule moves on."""

    rule: Rule
    settings: Any = ()  # numbers, which are data of the compiled rule
    needs_gradient: bool = True
    softening: float = 1.0  # the share of a softened gradient's softness that is in force


def _stay(norm: type[Norm], problem: Problem, state: Any, *_: Any) -> Any:
    return state


FINAL_CHECK = Update(_stay, needs_gradient=False)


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
    def updates(self) -> Sequence[Update]:
        """One run of an evaluation."""

    def objective(self, problem: Problem) -> Objective:
        """The loss to raise."""
        return Objective(objectives.target_lead, Targets(problem.labels, problem.target))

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

    def _passes(self, update: Update) -> float:
        return self.gradient.passes if update.needs_gradient else self.samples_per_point

    @property
    def passes_per_run(self) -> float:
        return sum(map(self._passes, self.updates()))

    def state_size(self, count: int, pixels: int) -> int:
        return kernel_size(count, pixels, self.batch_size)

    def sampled_logits(self, classifier: Classifier, points: np.ndarray) -> np.ndarray:
        return self.gradient.sampled_logits(classifier, points)

    def first_state(
        self, classifier: Classifier, problem: Problem, origins: np.ndarray, seed: np.int32
    ) -> Any:
        return self.init(problem, ops.convert_to_tensor(origins), backend.fold_seed(seed, -1))

    def chunks(self, classifier: Classifier) -> Iterator[Chunk]:
        first = 0
        for _, group in itertools.groupby(self.updates(), lambda update: update.rule):
            updates = list(group)
            passes = self._passes(updates[0])
            if self._pays_to_compile(classifier, updates):
                for begin, end in in_chunks(len(updates)):
                    steps = functools.partial(
                        self._steps, classifier, updates[begin:end], first + begin
                    )
                    yield Chunk(steps, (end - begin) * passes)
            else:
                for index, update in enumerate(updates, first):
                    yield Chunk(functools.partial(self._step, classifier, update, index), passes)
            first += len(updates)

    def _pays_to_compile(self, classifier: Classifier, updates: list[Update]) -> bool:
        is_plain = self.gradient == Exact() and updates[0].needs_gradient
        is_plain &= not (classifier.is_eight_bit or self.is_stepwise)
        return (
            is_plain and len(updates) >= LONG_RUN and 0 < len(classifier.variables) <= FEW_VARIABLES
        )

    def _steps(
        self,
        classifier: Classifier,
        updates: list[Update],
        first: int,
        batch: Batch,
        seen: Problem,
        seed: np.int32,
    ) -> Batch:
        """`_step` for each of the updates, in one call."""
        loss, data = self.objective(seen)
        apply = _applying(updates[0].rule, self.geometry, self.early_stop)

        def steps(batch: Batch, data: Any, table: Any, seed: Tensor, first: Tensor) -> Any:
            shown = ops.shape(keras.tree.flatten(data)[0])[0]
            rows = ops.mod(ops.arange(ops.shape(batch.problem.labels)[0], dtype="int32"), shown)

            def step(loop: tuple[Tensor, Any, Best]) -> tuple[Tensor, Any, Best]:
                index, state, best = loop
                found = Exact().in_graph(classifier, loss, state.point[:shown], data)
                result = keras.tree.map_structure(
                    lambda each: ops.take(each, rows, axis=0), found._replace(logits=())
                )
                now, settings = Batch(batch.problem, state, best), row_of(table, index)[0]
                return index + 1, *apply(now, result, (), settings, seed, first + index)

            count, start = ops.shape(table[1])[0], (0, batch.state, batch.best)
            return backend.while_loop(lambda loop: loop[0] < count, step, start)[1:]

        compiled = classifier.compiled((apply, loss), steps)
        return Batch(
            batch.problem, *compiled(batch, data, as_table(updates), seed, np.int32(first))
        )

    def _step(
        self,
        classifier: Classifier,
        update: Update,
        index: int,
        batch: Batch,
        seen: Problem,
        seed: np.int32,
    ) -> Batch:
        points = as_numpy(batch.state.point)[: len(seen.labels)]
        if update.needs_gradient:
            loss, data = objectives.shared(self.objective(seen))
            found = self.gradient_for(seen, update.softening)(classifier, loss, points, data)
            result = found._replace(logits=())
        else:
            result = GradientResult(sampled_logits=self.sampled_logits(classifier, points))
        instead: Trial | tuple[()] = ()
        if classifier.is_eight_bit:
            points = rounded(self.norm, seen.images, points, seen.radius)
            instead = Trial(points, self.sampled_logits(classifier, points))
        answers = filled((result, instead), batch.problem.labels.shape[0])
        settings = keras.tree.map_structure(np.float32, update.settings)
        apply = _compiled(_applying(update.rule, self.geometry, self.early_stop))
        return Batch(batch.problem, *apply(batch, *answers, settings, seed, np.int32(index)))


def gradient_at(
    classifier: Classifier, gradient: Gradient, images: np.ndarray, labels: np.ndarray
) -> GradientResult:
    """Toward any mistake, for one batch of flattened images, by the trace that attacks share."""
    targets = Targets(labels.astype("int32"), np.full(len(labels), losses.UNTARGETED, "int32"))
    loss, data = objectives.shared(Objective(objectives.target_lead, targets))
    return gradient(classifier, loss, images, data)


def as_table(updates: Sequence[Update]) -> tuple[Any, np.ndarray]:
    """The updates' settings and softening, as columns that a loop in a graph can read."""
    rows = [(update.settings, update.softening) for update in updates]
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
def _applying(rule: Rule, norm: type[Norm], early_stop: bool) -> Callable[..., tuple[Any, Best]]:
    """Checks the state's point, or a trial instead of it, and applies the rule."""

    @backend.fused
    def apply(
        batch: Batch,
        sampled: GradientResult,
        instead: Any,
        settings: Any,
        seed: Tensor,
        index: Tensor,
    ) -> tuple[Any, Best]:
        problem, state, best = batch
        result = sampled._replace(logits=_least_fooled(sampled.sampled_logits, problem.labels))
        if ops.is_tensor(result.gradient):
            result = result._replace(gradient=without_nan(result.gradient))
        best = better(
            norm, early_stop, problem, best, instead or Trial(state.point, sampled.sampled_logits)
        )
        return rule(norm, problem, state, result, settings, backend.fold_seed(seed, index)), best

    return apply


_compiled = functools.lru_cache(maxsize=128)(backend.compile_function)
