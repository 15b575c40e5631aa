"""Seeded samples that keep the classes' proportions."""

from typing import NamedTuple

import numpy as np

from training.data.split import Split


class _Queue(NamedTuple):
    """A shuffle of a split in which every prefix is stratified."""

    order: np.ndarray
    first_of_class: np.ndarray
    last_of_class: np.ndarray

    @property
    def every_class_first(self) -> np.ndarray:
        return np.argsort(~self.first_of_class, kind="stable")


def stratified_sample(split: Split, count: int, seed: int) -> Split:
    """Returns `count` examples, or all if there are fewer, with every class if they suffice."""
    queue = _stratified_queue(split.labels, seed)
    return split.take(queue.order[np.sort(queue.every_class_first[:count])])


def stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """Returns all rows, so that the first N are those of a `stratified_sample` of N."""
    queue = _stratified_queue(labels, seed)
    return queue.order[queue.every_class_first]


def hold_out(split: Split, count: int, seed: int) -> tuple[Split, Split]:
    """Returns (rest, validation). Any prefix of either is a stratified sample of it.

    Every class keeps an example in the rest, even if validation then has fewer than `count`,
    unless the split is nothing but copies of one picture a class.
    Validation holds an image once, and its copies are in neither part.
    """
    queue = _stratified_queue(split.labels, seed)
    numbers = split.image_numbers()[queue.order]
    spare = np.flatnonzero(~np.isin(numbers, numbers[queue.last_of_class]))
    if not len(spare):
        # Each class is one picture. Stored more than once, it is validation that gets it.
        spare = np.flatnonzero(~queue.last_of_class)
    held = spare[np.sort(np.unique(numbers[spare], return_index=True)[1])][:count]
    is_rest = ~np.isin(numbers, numbers[held])
    return split.take(queue.order[is_rest]), split.take(queue.order[held])


def _stratified_queue(labels: np.ndarray, seed: int) -> _Queue:
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    labels = labels[shuffled]
    counts = np.bincount(labels)
    class_size = counts[labels]
    class_start = (np.cumsum(counts) - counts)[labels]
    rank_in_class = np.argsort(np.argsort(labels, kind="stable")) - class_start
    # Spread each class evenly over [0, 1], then merge them.
    merged = np.argsort((rank_in_class + 0.5) / class_size, kind="stable")
    return _Queue(
        order=shuffled[merged],
        first_of_class=(rank_in_class == 0)[merged],
        last_of_class=(rank_in_class == class_size - 1)[merged],
    )
