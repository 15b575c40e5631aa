"""The one loop behind the iterative attacks: restarts, batching, and keeping the best point."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Attack, Network, OnProgress, Outcome, OutOfTime, Problem, Trial
from gbn_keras.attacks.check import pulled_inside
from gbn_keras.attacks.eight_bit import on_levels
from gbn_keras.attacks.padding import padded_size
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.threat import Norm


class Best(NamedTuple):
    point: Tensor
    margin: Tensor
    is_safely_wrong: Tensor


@dataclass(frozen=True)
class IterativeAttack(Attack):
    """An attack written as `start` and `step`, on a state whose tensors all lead with the batch.

    The steps run in compiled stretches. Between them, examples that are done leave the batch.
    """

    @property
    @abstractmethod
    def iterations(self) -> int:
        """How often `step` is called in one run."""

    @abstractmethod
    def start(self, network: Network, problem: Problem, seed: Tensor) -> Any:
        """The first state."""

    @abstractmethod
    def step(
        self, network: Network, problem: Problem, state: Any, index: Tensor, seed: Tensor
    ) -> tuple[Any, Trial]:
        """The next state, and a point that was tried. One outside the ball is ignored."""

    def aims(self, victim: Classifier, logits: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        """`Problem.aim` for each run of one restart."""
        return [np.zeros_like(labels)]

    def within(self, batch_size: int) -> Self:
        """The attack, set to give the model no more images at once than this."""
        return dataclasses.replace(self, batch_size=min(self.batch_size, batch_size))

    def has_given_up(self, state: Any) -> Tensor | None:
        """Examples on which further steps of this run are useless."""
        return None

    def lacks_start(self, state: Any) -> Tensor | None:
        return None

    @property
    def passes_per_step(self) -> float:
        return 3

    def cost(self, victim: Classifier) -> float:
        example = np.zeros((1, victim.num_classes), "float32"), np.zeros(1, "int32")
        runs = self.restarts * len(self.aims(victim, *example))
        return runs * self.iterations * self.passes_per_step

    def run(
        self, victim: Classifier, images: np.ndarray, labels: np.ndarray, on_progress: OnProgress
    ) -> Outcome:
        return _Search(self, victim, images, labels, on_progress).run()


def likeliest_rivals(logits: np.ndarray, labels: np.ndarray, count: int) -> list[np.ndarray]:
    """Each example's best wrong class, its second best, and so on, for at most `count`."""
    rivals = np.where(labels[:, None] == np.arange(logits.shape[1]), np.inf, -logits)
    return list(rivals.argsort(axis=1, kind="stable").T[: min(count, logits.shape[1] - 1)])


@backend.fused
def _better(norm: type[Norm], early_stop: bool, best: Best, trial: Trial, problem: Problem) -> Best:
    margin = losses.margin(trial.logits, problem.labels)
    is_safely_wrong = margin > losses.SAFE_LEAD * ops.max(ops.abs(trial.logits), axis=-1)
    is_inside = norm.measure(trial.point - problem.images) <= problem.radius * (1 + 2e-5) + 1e-7
    wins = ops.logical_and(is_inside[:, 0], margin >= best.margin)
    if early_stop:
        # An example that is done keeps its point, however long its batch goes on.
        wins = ops.logical_and(wins, ops.logical_not(best.is_safely_wrong))
    return Best(
        ops.where(wins[:, None], trial.point, best.point),
        ops.where(wins, margin, best.margin),
        ops.where(wins, is_safely_wrong, best.is_safely_wrong),
    )


class _Search:
    """One call of an attack."""

    def __init__(
        self,
        attack: IterativeAttack,
        victim: Classifier,
        images: np.ndarray,
        labels: np.ndarray,
        on_progress: OnProgress,
    ) -> None:
        attack = attack.within(victim.batch_size)
        self.attack, self.victim, self.on_progress = attack, victim, on_progress
        self.images, self.labels = images, labels
        self.logits = victim.predict_logits(images)
        margin, self.passes = losses.leads(self.logits, labels), np.zeros(len(labels))
        is_wrong = self.logits.argmax(1) != labels
        self.best = Best(
            images.copy(), np.where(is_wrong, margin, -np.inf).astype("float32"), is_wrong
        )
        self.ever_started = is_wrong.copy()

        # Radius, seed and restarts are data, not part of the trace.
        traced = dataclasses.replace(attack, radius=0.0, seed=0, restarts=1, batch_size=1)
        self.start = victim.compiled((traced, "start"), _start_function(traced, victim))
        self.advance = victim.compiled(
            (traced, "advance", victim.is_eight_bit), _advance_function(traced, victim)
        )

    def run(self) -> Outcome:
        attack, is_finished = self.attack, True
        try:
            self._attack_all()
        except OutOfTime:
            is_finished = False
        found = pulled_inside(attack.norm, attack.radius, self.images, self.best.point)
        return Outcome(found, int((~self.ever_started).sum()), self.passes, is_finished)

    def _attack_all(self) -> None:
        attack = self.attack
        aims = attack.aims(self.victim, self.logits, self.labels)
        runs = list(itertools.product(range(attack.restarts), aims))
        seeds = np.random.default_rng(attack.seed)
        for number, (restart, aim) in enumerate(runs):
            wanted = np.flatnonzero(~(self.best.is_safely_wrong & attack.early_stop))
            batches = range(0, len(wanted), attack.batch_size)
            for done, at in enumerate(batches):
                seed = np.int32(seeds.integers(2**31))
                rows = wanted[at : at + attack.batch_size]
                for share in self._attack_batch(rows, aim, restart, seed):
                    self.on_progress((number + (done + share) / len(batches)) / len(runs))

    def _attack_batch(
        self, rows: np.ndarray, aim: np.ndarray, restart: int, seed: np.int32
    ) -> Iterator[float]:
        attack = self.attack
        count = len(rows)
        rows = np.resize(rows, min(padded_size(count), attack.batch_size))
        problem = Problem(
            self.images[rows],
            self.labels[rows],
            np.full((len(rows), 1), attack.radius, "float32"),
            aim[rows].astype("int32"),
            np.full(len(rows), restart, "int32"),
            self.logits[rows].std(axis=1, keepdims=True) + np.float32(1e-30),
        )
        best = Best(*(values[rows] for values in self.best))
        state = self.start(problem, seed)
        is_real = np.arange(len(rows)) < count
        stretch = max(5, min(attack.iterations // 25, 200))
        for begin in range(0, attack.iterations, stretch):
            end = min(begin + stretch, attack.iterations)
            state, best, is_done = self.advance(
                problem, state, best, np.int32(begin), np.int32(end), seed
            )
            self.passes[rows[is_real]] += (end - begin) * attack.passes_per_step
            yield end / attack.iterations
            going = np.flatnonzero(is_real & ~ops.convert_to_numpy(is_done))
            is_over = end == attack.iterations or not len(going)
            if is_over or padded_size(len(going)) < len(rows):
                self._keep(rows, is_real, state, best)
                if is_over:
                    return
                kept = np.resize(going, padded_size(len(going)))
                rows, is_real = rows[kept], np.arange(len(kept)) < len(going)
                problem, state, best = _take((problem, state, best), kept)

    def _keep(self, rows: np.ndarray, is_real: np.ndarray, state: Any, best: Best) -> None:
        for stored, values in zip(self.best, best, strict=True):
            stored[rows[is_real]] = ops.convert_to_numpy(values)[is_real]
        lacks_start = self.attack.lacks_start(state)
        started = is_real if lacks_start is None else is_real & ~ops.convert_to_numpy(lacks_start)
        self.ever_started[rows[started]] = True


def _take(structure: Any, rows: np.ndarray) -> Any:
    return keras.tree.map_structure(lambda values: ops.convert_to_numpy(values)[rows], structure)


def _start_function(attack: IterativeAttack, victim: Classifier) -> Any:
    return lambda problem, seed: attack.start(victim, problem, backend.fold_seed(seed, -1))


def _advance_function(attack: IterativeAttack, victim: Classifier) -> Any:
    def is_done(state: Any, best: Best) -> Tensor:
        done = ops.logical_and(best.is_safely_wrong, attack.early_stop)
        given_up = attack.has_given_up(state)
        return done if given_up is None else ops.logical_or(done, given_up)

    def advance(
        problem: Problem, state: Any, best: Best, begin: Tensor, end: Tensor, seed: Tensor
    ) -> tuple[Any, Best, Tensor]:
        def goes_on(loop: tuple[Any, ...]) -> Tensor:
            index, state, best = loop
            return ops.logical_and(index < end, ops.logical_not(ops.all(is_done(state, best))))

        def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            index, state, best = loop
            state, trial = attack.step(
                victim, problem, state, index, backend.fold_seed(seed, index)
            )
            if victim.is_eight_bit:
                point = on_levels(attack.geometry, problem.images, trial.point, problem.radius)
                trial = Trial(point, victim.logits(point))
            return (
                index + 1,
                state,
                _better(attack.geometry, attack.early_stop, best, trial, problem),
            )

        _, state, best = backend.while_loop(goes_on, step, (begin, state, best))
        return state, best, is_done(state, best)

    return advance
