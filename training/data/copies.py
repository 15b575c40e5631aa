"""Keeps identical images from lying on both sides of a split."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

import numpy as np

from training.data.split import Data, Split

COPY_OF_TRAINING = "a test image with a copy among the training images"
COPY_OF_TEST = "a copy of a test image"

Namer = Callable[[int], str]


def number_images(fingerprints: Iterable[Hashable]) -> np.ndarray:
    """Returns `Split.identities`: a number for each image, which identical ones share."""
    numbers: dict[Hashable, int] = {}
    return np.fromiter((numbers.setdefault(each, len(numbers)) for each in fingerprints), np.int64)


def with_honest_test(data: Data, source: str, train_name: Namer, test_name: Namer) -> Data:
    """Leaves out the test images that have a copy in training, and says what copies there are.

    In a split of our own making, each test image also counts once. The namers take positions.
    """
    train, test = data.train, data.test
    notes = _describe_copies(data, train_name, test_name)
    is_leaked = np.isin(test.image_numbers(), train.image_numbers())
    if is_leaked.all():
        return replace(data, notes=(*data.notes, *notes), test_fault=_fault(data, source))

    is_repeat = ~is_leaked & ~_is_first(test.image_numbers())
    dropped = {COPY_OF_TRAINING: is_leaked}
    if is_leaked.any():
        notes.append(
            f"Test images with a copy among the training images: {is_leaked.sum():,} of "
            f"{len(test):,}. They are left out of the test."
        )
    if data.is_our_split:
        dropped[COPY_OF_TEST] = is_repeat
    elif is_repeat.any():
        notes.append(f"Test images that repeat another, and are kept: {is_repeat.sum():,}.")
    left_out = {
        test_name(position): reason
        for reason, is_dropped in dropped.items()
        for position in test.positions[is_dropped]
    }
    return replace(
        data,
        test=test.take(np.flatnonzero(~np.any(list(dropped.values()), axis=0))),
        left_out=data.left_out | left_out,
        notes=(*data.notes, *notes),
    )


def _describe_copies(data: Data, train_name: Namer, test_name: Namer) -> list[str]:
    splits: tuple[Split, Split] = data.train, data.test
    numbers = np.concatenate([split.image_numbers() for split in splits])
    labels = np.concatenate([split.labels for split in splits])
    _, firsts, groups = np.unique(numbers, return_index=True, return_inverse=True)
    if len(firsts) == len(numbers):
        return []
    notes = [
        f"Identical images: {len(numbers):,} images hold {len(firsts):,} different pictures, and "
        "the others are copies."
    ]

    def describe(index: int) -> str:
        if index < len(data.train):
            name = train_name(data.train.positions[index])
        else:
            name = test_name(data.test.positions[index - len(data.train)])
        return f"{name!r} ({data.class_names[labels[index]]!r})"

    if len(conflicts := np.flatnonzero(labels != labels[firsts[groups]])):
        notes.append(
            f"Pictures stored under different classes: {len(np.unique(groups[conflicts])):,}, such "
            f"as {describe(firsts[groups[conflicts[0]]])} and {describe(conflicts[0])}. "
            "Check their labels."
        )
    return notes


def _is_first(numbers: np.ndarray) -> np.ndarray:
    return np.isin(np.arange(len(numbers)), np.unique(numbers, return_index=True)[1])


def _fault(data: Data, source: str) -> str:
    if len(data.test):
        return (
            f"Every test image of {source} is a copy of a training image, so no accuracy on them "
            "would be true. Give it test images that are not among the training images."
        )
    return (
        f"{source} has too few sound images that are not copies of one another to test on. "
        "Add different images."
    )
