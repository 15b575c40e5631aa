"""The model and images under evaluation, and the one way by which an example enters the record."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gbn_keras.attacks.check import distances, verdicts
from gbn_keras.attacks.eight_bit import snapped
from gbn_keras.attacks.starts import StartingImages as Donors
from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.journal import Finding
from gbn_keras.evaluation.record import Example, Record, Smallest

MOST_DONORS, MOST_DONOR_VALUES = 512, 2**23


@dataclass
class Case:
    """`judge` is the model whose answers decide."""

    judge: Classifier
    images: Images
    labels: np.ndarray
    record: Record

    def __post_init__(self) -> None:
        self._rule = f" by {self.judge.votes} votes" * (self.judge.votes > 1)
        known = self.record.predictions(self._rule)
        new = np.setdiff1d(np.arange(len(self.labels)), list(known))
        for rows in self.images.chunks(new):
            self.record.add_predictions(self._rule, rows, self.judge.decisions(self.images[rows]))
        known = self.record.predictions(self._rule)
        self.predicted = np.array([known[row] for row in range(len(self.labels))], "int32")
        self.is_correct = self.predicted == self.labels

    def space(self, norm: str) -> str:
        return norm + " 8-bit" * self.judge.is_eight_bit + self._rule

    @functools.cached_property
    def donors(self) -> Donors:
        count = min(MOST_DONORS, max(MOST_DONOR_VALUES // int(np.prod(self.images.shape)), 16))
        return Donors(self.images[:count], self.predicted[:count])

    def smallest(self, norm: str) -> Smallest:
        return self.record.smallest(self.space(norm), len(self.labels))

    def is_broken(self, norm: str, radius: float) -> np.ndarray:
        return self.is_correct & (self.smallest(norm).distances <= self.judge.allowed(radius))

    def examples(self, norm: str, radius: float, rows: np.ndarray) -> np.ndarray:
        """Each image's smallest example within the radius, or else the image."""
        points = self.images[rows].copy()
        for place in np.flatnonzero(self.is_broken(norm, radius)[rows]):
            points[place] = self.record.point(self.space(norm), rows[place])
        return points

    def verified(self, norm: str, radius: float, rows: np.ndarray, found: np.ndarray) -> Finding:
        """Those of `found` that count."""
        found = snapped(found) if self.judge.is_eight_bit else found
        wins, predicted = verdicts(
            self.judge, norm, radius, self.images[rows], self.labels[rows], found
        )
        return Finding(rows[wins], found[wins], 0, predicted[wins])

    def as_examples(self, norm: str, attack: str, finding: Finding) -> Iterable[Example]:
        if not len(finding.rows):
            return []
        assert finding.predicted is not None
        lengths = distances(norm, finding.images, self.images[finding.rows])
        columns = (
            finding.rows.tolist(),
            lengths.tolist(),
            finding.predicted.tolist(),
            finding.images,
        )
        return [Example(row, attack, *rest) for row, *rest in zip(*columns, strict=True)]

    def offer(self, norm: str, attack: str, rows: np.ndarray, found: np.ndarray) -> None:
        """Keeps those of someone's examples that fool the model, at whatever distance."""
        if len(rows):
            finding = self.verified(norm, np.inf, rows, found)
            self.record.add(self.space(norm), self.as_examples(norm, attack, finding))
