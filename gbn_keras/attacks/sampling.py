"""Querying many points around each example without holding them all in memory."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import keras
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.iterative import IterativeAttack
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier

MOST_COPIES = 32


@dataclass(frozen=True, kw_only=True)
class SamplingAttack(IterativeAttack):
    """An attack whose batches hold several copies of each example."""

    copies: int = field(default=MOST_COPIES, repr=False)

    def within(self, batch_size: int) -> Self:
        limit = min(self.batch_size, batch_size)
        copies = min(self.copies, limit)
        return replace(self, copies=copies, batch_size=limit // copies)


def sum_over_samples(
    function: Callable[[Problem, Tensor, Tensor], tuple[Tensor, ...]],
    widths: tuple[int, ...],
    problem: Problem,
    point: Tensor,
    samples: int,
    most_copies: int,
    seed: Tensor,
) -> tuple[Tensor, ...]:
    """Calls `function(problem, point, seed)` on `samples` copies of each example, a few at a time.

    It returns one `(rows, width)` tensor for each of `widths`; each is summed over the copies.
    """
    copies = max(size for size in range(1, most_copies + 1) if samples % size == 0)
    copied, points = keras.tree.map_structure(
        lambda values: ops.tile(values, (copies, *[1] * (len(values.shape) - 1))), (problem, point)
    )

    def add(loop: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        index, *totals = loop
        terms = function(copied, points, backend.fold_seed(seed, index))
        return index + 1, *(
            total + ops.sum(ops.reshape(term, (copies, -1, width)), axis=0)
            for total, term, width in zip(totals, terms, widths, strict=True)
        )

    zeros = (ops.zeros_like(point[:, :width]) for width in widths)
    return backend.while_loop(lambda loop: loop[0] < samples // copies, add, (0, *zeros))[1:]


def margin_at(classifier: Classifier, problem: Problem, point: Tensor) -> Tensor:
    margin = losses.margin(classifier.logits(point), problem.labels)[:, None]
    return ops.where(ops.isfinite(margin), margin, 0.0)
