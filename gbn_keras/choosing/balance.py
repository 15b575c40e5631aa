"""Unequal classes: when to balance them, and an epoch in which they are equal."""

import statistics

import numpy as np

LARGEST_EQUAL_RATIO = 1.5
# Of each image of a small class, in a whole run. Tuned on held-out training images.
MOST_DRAWS, FEWEST_BALANCED_EPOCHS = 30, 3
MARGIN_OF_ONE_IMAGE = 7.0  # in logits, and tuned likewise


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


def most_balanced_epochs(labels: np.ndarray) -> int:
    """Beyond these, the smaller classes are learned by heart, and their new images are missed."""
    sizes = np.unique(labels, return_counts=True)[1]
    draws_an_epoch = sizes.mean() / statistics.median_low(sizes)
    return max(round(MOST_DRAWS / draws_an_epoch), FEWEST_BALANCED_EPOCHS)


def class_margins(labels: np.ndarray, num_classes: int) -> tuple[float, ...]:
    """What training takes off each class's logit.

    Drawing a rare class more often teaches the model those few images, and new ones are still
    missed. A margin that falls with the fourth root of the class's size (Cao et al., 2019) moves
    the boundary away from them.
    """
    sizes = np.bincount(labels, minlength=num_classes)
    # A class without images gets no margin, which would only favour it.
    margins = MARGIN_OF_ONE_IMAGE * np.where(sizes > 0, sizes, sizes.max()) ** -0.25
    return tuple((margins - margins.min()).tolist())


def rarest_first(labels: np.ndarray) -> np.ndarray:
    """The rows, with the classes taking turns, so that any first few are as equal as can be."""
    by_class = np.argsort(labels, kind="stable")
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return by_class[np.argsort(place_in_class, kind="stable")]
