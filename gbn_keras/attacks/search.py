"""The driver for evaluation: it batches an attack's runs, and drops broken images as it goes."""

import contextlib
import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from gbn_keras.attacks import losses
from gbn_keras.attacks.base import (
    NO_HINTS,
    Attack,
    Hints,
    OnProgress,
    Outcome,
    OutOfTime,
    Problem,
    unobserved,
)
from gbn_keras.attacks.best import Best, Trial, scored
from gbn_keras.attacks.check import pulled_inside
from gbn_keras.attacks.losses import UNTARGETED
from gbn_keras.attacks.padding import as_numpy, filled, padded_size, rows_of
from gbn_keras.attacks.starts import StartingImages
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier


class Batch(NamedTuple):
    """Runs under way. Every tensor in it leads with the same number of rows."""

    problem: Problem
    state: Any
    best: Best


class Chunk(NamedTuple):
    """The steps between two looks at which runs are done."""

    # From a batch, the first rows that the model must see (in NumPy) and a seed, to the next batch.
    advance: Callable[[Batch, Problem, np.int32], Batch]
    passes: float


def in_chunks(steps: int) -> Iterator[tuple[int, int]]:
    """Where each compiled chunk of a long run begins and ends."""
    length = max(5, min(steps // 25, 200))
    return ((begin, min(begin + length, steps)) for begin in range(0, steps, length))


@dataclass(frozen=True)
class SearchAttack(Attack):
    """An attack made of runs: one on each image for each restart, target class and variant."""

    is_thread_safe = True

    @abstractmethod
    def first_state(
        self, classifier: Classifier, problem: Problem, origins: np.ndarray, seed: np.int32
    ) -> Any:
        """Arrays or tensors that all lead with the batch."""

    @abstractmethod
    def chunks(self, classifier: Classifier) -> Iterator[Chunk]:
        """One whole run."""

    @property
    @abstractmethod
    def passes_per_run(self) -> float: ...

    @property
    def target_ranks(self) -> Sequence[int]:
        """The wrong classes to aim at, 0 being the likeliest."""
        return (UNTARGETED,)

    def ranks_among(self, num_classes: int) -> list[int]:
        return [rank for rank in self.target_ranks if rank < num_classes - 1]

    def target_classes(
        self, classifier: Classifier, logits: np.ndarray, labels: np.ndarray, hints: Hints
    ) -> np.ndarray:
        """`(images, ranks)`, from the clean logits."""
        ranks = self.ranks_among(classifier.num_classes)
        if not ranks:
            return np.zeros((len(labels), 0), "int32")
        return as_numpy(losses.rivals_ranked(logits, labels, ranks))

    def variants(self, num_domains: int) -> Sequence[int]:
        """The values of `Problem.variant`, for a model with this many branches."""
        return (0,)

    def origins(self, problem: Problem, hints: Hints, random: np.random.Generator) -> np.ndarray:
        """The examples or other images that runs start from, or else their own images."""
        return problem.images

    def within(self, batch_size: int) -> Self:
        """The attack, set to give the model no more images at once than this."""
        return dataclasses.replace(self, batch_size=min(self.batch_size, batch_size))

    def state_size(self, count: int, pixels: int) -> int:
        """The rows of a batch of which the model sees `count`."""
        return count

    def sampled_logits(self, classifier: Classifier, points: np.ndarray) -> np.ndarray:
        """`(points, passes, classes)`."""
        return classifier.predict_logits(points)[:, None]

    def has_given_up(self, state: Any) -> Tensor | None:
        """Examples on which further steps of this run are useless."""
        return None

    def lacks_start(self, state: Any) -> Tensor | None:
        return None

    def cost(self, classifier: Classifier) -> float:
        ranks = self.ranks_among(classifier.num_classes)
        runs = self.restarts * len(ranks) * len(self.variants(classifier.num_domains))
        return runs * self.passes_per_run

    def run(
        self,
        classifier: Classifier,
        images: np.ndarray,
        labels: np.ndarray,
        on_progress: OnProgress = unobserved,
        hints: Hints = NO_HINTS,
    ) -> Outcome:
        search = _Search(self.within(classifier.batch_size), classifier, images, labels, hints)
        try:
            search.run(on_progress)
        except OutOfTime:
            return search.outcome()._replace(is_finished=False)
        return search.outcome()


class _Search:
    """One call of an attack: each image's best point, and the runs that improve on it."""

    def __init__(
        self,
        attack: SearchAttack,
        classifier: Classifier,
        images: np.ndarray,
        labels: np.ndarray,
        hints: Hints,
    ) -> None:
        self.attack, self.classifier = attack, classifier
        self.images, self.labels = images, labels.astype("int32")
        self.radii, self.random = (
            attack.radii(hints, len(images)),
            np.random.default_rng(attack.seed),
        )
        sampled = attack.sampled_logits(classifier, images)
        self.logits = sampled.mean(1)
        pool = hints.starting_images or StartingImages(images, self.logits.argmax(1))
        self.hints = hints._replace(starting_images=pool)

        clean = rows_of(scored(Trial(images, sampled), self.labels), np.arange(len(images)))
        # Any point that a run tries is preferred to an image that is classified rightly.
        is_wrong = self.logits.argmax(1) != labels
        self.best = clean._replace(margin=np.where(is_wrong, clean.margin, np.float32(-np.inf)))
        self.has_started, self.passes = is_wrong, np.zeros(len(images))

    def outcome(self) -> Outcome:
        found = pulled_inside(self.attack.norm, self.radii, self.images, self.best.point)
        return Outcome(found, int((~self.has_started).sum()), self.passes)

    def run(self, on_progress: OnProgress) -> None:
        """Takes the runs in full batches, all images' first before any image's second."""
        attack, count = self.attack, len(self.images)
        targets = attack.target_classes(self.classifier, self.logits, self.labels, self.hints)
        variants = attack.variants(self.classifier.num_domains)
        kinds = np.array(
            list(itertools.product(range(attack.restarts), range(targets.shape[1]), variants))
        )
        waiting = np.arange(total := len(kinds) * count)
        while len(waiting := waiting[~self._is_done(waiting % count)]):
            runs, waiting = waiting[: attack.batch_size], waiting[attack.batch_size :]
            owners, (restart, column, variant) = runs % count, kinds[runs // count].T
            problem = Problem(
                self.images[owners],
                self.labels[owners],
                self.radii[owners, None].astype("float32"),
                targets[owners, column].astype("int32"),
                variant.astype("int32"),
                restart.astype("int32"),
                self.logits[owners].std(axis=1, keepdims=True) + np.float32(1e-30),
            )
            with contextlib.closing(self._run_batch(owners, problem)) as shares:
                for share in shares:
                    on_progress(1 - (len(waiting) + (1 - share) * len(runs)) / total)

    def _is_done(self, owners: np.ndarray) -> np.ndarray:
        return self.best.is_safely_wrong[owners] & self.attack.early_stop

    def _run_batch(self, owners: np.ndarray, problem: Problem) -> Generator[float, None, None]:
        """Takes the runs to their end, and yields the share of it that is done."""
        attack, count = self.attack, len(owners)
        known = None if self.hints.known is None else self.hints.known[owners]
        origins = attack.origins(problem, self.hints._replace(known=known), self.random)
        seed, spent, whole = np.int32(self.random.integers(2**31)), 0.0, attack.passes_per_run
        # `going` lists the rows that still run, and the `seen` rows cover them.
        going, (shown, size) = np.arange(count), self._sizes(count)
        owners, problem, origins = filled((owners, problem, origins), size)
        seen, problem = rows_of(problem, slice(shown)), _as_tensors(problem)
        state = attack.first_state(self.classifier, problem, origins, seed)
        batch = Batch(problem, state, rows_of(self.best, owners))
        try:
            for chunk in attack.chunks(self.classifier):
                batch = chunk.advance(batch, seen, seed)
                np.add.at(self.passes, owners[going], chunk.passes)
                going = self._still_going(batch, owners, going)
                spent += chunk.passes
                yield spent / whole
                if not len(going):
                    return
                shown, size = self._sizes(len(going))
                if shown < len(seen.labels):
                    owners, batch = rows_of((owners, batch), np.resize(going, size))
                    seen, batch = rows_of(batch.problem, slice(shown)), _as_tensors(batch)
                    going = np.arange(len(going))
        finally:
            self._keep(batch, owners, going)

    def _sizes(self, count: int) -> tuple[int, int]:
        """The rows that the model sees, and those of the whole batch."""
        seen = min(padded_size(count), self.attack.batch_size)
        return seen, self.attack.state_size(seen, self.images.shape[1])

    def _still_going(self, batch: Batch, owners: np.ndarray, going: np.ndarray) -> np.ndarray:
        """Ends the runs that have succeeded or given up, and all others on a broken image."""
        is_over = as_numpy(batch.best.is_safely_wrong)[going] & self.attack.early_stop
        if (has_given_up := self.attack.has_given_up(batch.state)) is not None:
            is_over |= as_numpy(has_given_up)[going]
        self._keep(batch, owners, going[is_over])
        return going[~is_over & ~self._is_done(owners[going])]

    def _keep(self, batch: Batch, owners: np.ndarray, rows: np.ndarray) -> None:
        """Gives each image the best of its runs among `rows`."""
        if not len(rows):
            return
        for owner, *found in zip(owners[rows], *rows_of(batch.best, rows), strict=True):
            run = Best(*found)
            is_better = run.is_safely_wrong > self.best.is_safely_wrong[owner]
            if (is_better or run.margin >= self.best.margin[owner]) and not self._is_done(owner):
                for stored, value in zip(self.best, run, strict=True):
                    stored[owner] = value
        if (lacks_start := self.attack.lacks_start(batch.state)) is not None:
            rows = rows[~as_numpy(lacks_start)[rows]]
        self.has_started[owners[rows]] = True


def _as_tensors(arrays: Any) -> Any:
    return keras.tree.map_structure(keras.ops.convert_to_tensor, arrays)
