"""Attacks that query the model themselves, in compiled chunks of many cheap steps."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.best import Best, Trial, better
from gbn_keras.attacks.eight_bit import on_levels
from gbn_keras.attacks.search import Batch, Chunk, SearchAttack, in_chunks
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier

_better = backend.fused(better)


@dataclass(frozen=True)
class IterativeAttack(SearchAttack):
    """An attack written as `start` and `step`, on a state whose tensors all lead with the batch.

    Each one traces the model anew. An attack that follows a gradient is a `GradientAttack`.
    """

    @property
    @abstractmethod
    def iterations(self) -> int:
        """How often `step` is called in one run."""

    @abstractmethod
    def start(self, classifier: Classifier, problem: Problem, seed: Tensor) -> Any:
        """The first state."""

    @abstractmethod
    def step(
        self, classifier: Classifier, problem: Problem, state: Any, index: Tensor, seed: Tensor
    ) -> tuple[Any, Trial]:
        """The next state, and a point that was tried. One outside the ball is ignored."""

    @property
    def passes_per_step(self) -> float:
        return 1

    @property
    def passes_per_run(self) -> float:
        return self.iterations * self.passes_per_step

    def as_traced(self) -> Self:
        """The attack without the settings that `start` and `step` never read."""
        return dataclasses.replace(self, radius=0.0, seed=0, restarts=1, batch_size=1)

    def first_state(
        self, classifier: Classifier, problem: Problem, origins: np.ndarray, seed: np.int32
    ) -> Any:
        traced = self.as_traced()

        def start(problem: Problem, seed: Tensor) -> Any:
            return traced.start(classifier, problem, backend.fold_seed(seed, -1))

        return classifier.compiled((traced, "start"), start)(problem, seed)

    def chunks(self, classifier: Classifier) -> Iterator[Chunk]:
        traced = self.as_traced()
        steps = classifier.compiled(
            (traced, "steps", classifier.is_eight_bit), functools.partial(traced._steps, classifier)
        )

        def advance(begin: int, end: int, batch: Batch, seen: Problem, seed: np.int32) -> Batch:
            return Batch(batch.problem, *steps(batch, np.int32(begin), np.int32(end), seed))

        for begin, end in in_chunks(self.iterations):
            yield Chunk(
                functools.partial(advance, begin, end), (end - begin) * self.passes_per_step
            )

    def _steps(
        self, classifier: Classifier, batch: Batch, begin: Tensor, end: Tensor, seed: Tensor
    ) -> tuple[Any, Best]:
        problem = batch.problem

        def goes_on(loop: tuple[Any, ...]) -> Tensor:
            index, state, best = loop
            is_over = ops.logical_and(best.is_safely_wrong, self.early_stop)
            if (has_given_up := self.has_given_up(state)) is not None:
                is_over = ops.logical_or(is_over, has_given_up)
            return ops.logical_and(index < end, ops.logical_not(ops.all(is_over)))

        def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            index, state, best = loop
            own_seed = backend.fold_seed(seed, index)
            state, trial = self.step(classifier, problem, state, index, own_seed)
            if classifier.is_eight_bit:
                point = on_levels(self.geometry, problem.images, trial.point, problem.radius)
                trial = Trial(point, classifier.logits(point))
            return index + 1, state, _better(self.geometry, self.early_stop, problem, best, trial)

        return backend.while_loop(goes_on, step, (begin, batch.state, batch.best))[1:]
