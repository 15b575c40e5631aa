"""Which test images are attacked: the first N, unless the test set's order would bias them."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from gbn_core.migrations import DataRules
from training.data.sampling import stratified_order
from training.data.split import Split

# Not the run's seed: runs are compared image by image, so all must get the same ones.
_SEED = 0
# At most this share of shuffled test sets is taken for ordered.
_CHANCE = 1e-3
# A class is out of proportion with less than this of its due, or more than the inverse.
_GROSS = 0.75
_LENGTHS_FROM_EACH_END = 16


@dataclass(frozen=True, eq=False)
class AttackOrder:
    """A test set's rows in an order that no count changes, so that a record can grow or shrink."""

    test: Split
    rows: np.ndarray
    is_stratified: bool = False

    def first(self, count: int | None = None) -> Split:
        return self.test.take(self.rows[:count])

    def note(self, count: int) -> str | None:
        if not self.is_stratified:
            return None
        taken = (
            f"a seeded, stratified sample of {count} was taken in place of the first {count}"
            if count < len(self.test)
            else "its images were taken in a seeded, stratified order"
        )
        return (
            f"The test set's classes are not evenly mixed, so {taken}: one image of each class, "
            "then the rest in proportion."
        )


def attack_order(test: Split, rules: int = DataRules.CURRENT) -> AttackOrder:
    """Under the first release's rules it is always the test set's own order."""
    if rules == DataRules.FIRST_RELEASE or _is_well_mixed(test.labels):
        return AttackOrder(test, np.arange(len(test)))
    return AttackOrder(test, stratified_order(test.labels, _SEED), is_stratified=True)


def _is_well_mixed(labels: np.ndarray) -> bool:
    """Whether the first N have the classes in proportion, as far as chance allows, for any N."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    total = len(labels)
    if len(sizes) in (1, total):
        return True
    if np.count_nonzero(np.diff(labels)) < len(sizes):
        return False  # Sorted, which a few images could not show by their counts.
    short = np.geomspace(1, total / 2, _LENGTHS_FROM_EACH_END).astype(int)
    lengths = np.union1d(short, total - short)
    least_chance = _CHANCE / (2 * len(lengths) * len(sizes))
    for length in lengths:
        counts, due = np.bincount(labels[:length], minlength=len(sizes)), sizes * length / total
        is_gross = (counts < _GROSS * due) | (_GROSS * counts > due)
        # Many classes have the same pair, and the tails are slow to sum.
        count, size = np.unique([counts[is_gross], sizes[is_gross]], axis=1)
        drawn = stats.hypergeom(total, size, length)
        if (np.minimum(drawn.cdf(count), drawn.sf(count - 1)) < least_chance).any():
            return False
    return True
