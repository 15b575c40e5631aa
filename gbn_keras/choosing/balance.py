"""Unequal classes: when to balance them, and an epoch in which they are equal."""

import numpy as np

LARGEST_EQUAL_RATIO = 1.5


def are_unequal(labels: np.ndarray) -> bool:
    sizes = np.unique(labels, return_counts=True)[1]
    return bool(sizes.max() > LARGEST_EQUAL_RATIO * sizes.min())


def balanced_order(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """As many rows as there are labels, shuffled, with each class equally often.

    No image comes a second time before the rest of its class has come once.
    """
    classes = np.unique(labels)
    each = -(-len(labels) // len(classes))
    rows = [np.resize(random.permutation(np.flatnonzero(labels == one)), each) for one in classes]
    return random.permutation(np.concatenate(rows))[: len(labels)]


def rarest_first(labels: np.ndarray) -> np.ndarray:
    """The rows, with the classes taking turns, so that any first few are as equal as can be."""
    by_class = np.argsort(labels, kind="stable")
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return by_class[np.argsort(place_in_class, kind="stable")]
