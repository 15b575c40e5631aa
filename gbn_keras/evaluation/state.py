"""The model and images under evaluation, and the one way by which an example enters the record."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gbn_keras.attacks.check import distances, verdicts
from gbn_keras.attacks.eight_bit import snapped
from gbn_keras.attacks.starts import StartingImages
from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.packing import packed_examples
from gbn_keras.evaluation.record import Example, Record, Smallest

MOST_STARTING_IMAGES, MOST_STARTING_VALUES = 512, 2**23


class Verified(NamedTuple):
    """Adversarial examples that count: their images' rows, themselves, and their classes."""

    rows: np.ndarray
    images: np.ndarray
    predicted: np.ndarray


@dataclass
class Evaluation:
    """The answers of `classifier` alone decide what is broken."""

    classifier: Classifier
    images: Images
    labels: np.ndarray
    record: Record

    def __post_init__(self) -> None:
        votes = self.classifier.votes
        self._rule = f" by {votes} votes" if votes > 1 else ""
        known = self.record.predictions(self._rule)
        new = np.setdiff1d(np.arange(len(self.labels)), list(known))
        for rows in self.images.chunks(new):
            classes = self.classifier.decisions(self.images[rows])
            self.record.add_predictions(self._rule, rows, classes)
        known = self.record.predictions(self._rule)
        self.predicted = np.array([known[row] for row in range(len(self.labels))], "int32")
        self.is_correct = self.predicted == self.labels

    def space(self, norm: str) -> str:
        """The record's name for the norm, with the rules that change what counts in it."""
        return norm + (" 8-bit" if self.classifier.is_eight_bit else "") + self._rule

    @functools.cached_property
    def starting_images(self) -> StartingImages:
        fitting = MOST_STARTING_VALUES // int(np.prod(self.images.shape))
        count = min(MOST_STARTING_IMAGES, max(fitting, 16))
        return StartingImages(self.images[:count], self.predicted[:count])

    def smallest(self, norm: str) -> Smallest:
        return self.record.smallest(self.space(norm), len(self.labels))

    def is_broken(self, norm: str, radius: float) -> np.ndarray:
        return self.is_correct & (self.smallest(norm).distances <= self.classifier.allowed(radius))

    def examples(self, norm: str, radius: float, rows: np.ndarray) -> np.ndarray:
        """Each image's smallest example within the radius, or else the image."""
        points = self.images[rows].copy()
        for place in np.flatnonzero(self.is_broken(norm, radius)[rows]):
            points[place] = self.record.point(self.space(norm), rows[place], points[place])
        return points

    def verified(self, norm: str, radius: float, rows: np.ndarray, found: np.ndarray) -> Verified:
        """Those of `found` that count."""
        found = snapped(found) if self.classifier.is_eight_bit else found
        wins, predicted = verdicts(
            self.classifier, norm, radius, self.images[rows], self.labels[rows], found
        )
        return Verified(rows[wins], found[wins], predicted[wins])

    def as_examples(self, norm: str, attack: str, found: Verified) -> list[Example]:
        if not len(found.rows):
            return []
        images, labels = self.images[found.rows], self.labels[found.rows]
        lengths = distances(norm, found.images, images)
        packed = packed_examples(
            self.classifier, norm, images, labels, found.images, found.predicted
        )
        columns: Any = (found.rows.tolist(), lengths.tolist(), found.predicted.tolist(), packed)
        return [Example(row, attack, *rest) for row, *rest in zip(*columns, strict=True)]

    def adopt(self, norm: str, attack: str, rows: np.ndarray, found: np.ndarray) -> None:
        """Keeps those examples from elsewhere that fool the model, at whatever distance."""
        if found.shape[1:] != (np.prod(self.images.shape),):
            return
        is_ours = np.isin(rows, np.flatnonzero(self.is_correct))
        if is_ours.any():
            verified = self.verified(norm, np.inf, rows[is_ours], found[is_ours])
            self.record.add(self.space(norm), self.as_examples(norm, attack, verified))
