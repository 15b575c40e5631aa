"""Makes an adversarial example smaller, and searches for each image's smallest one."""

import dataclasses
import itertools
from dataclasses import dataclass, field

import numpy as np

from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Attack, OnProgress, Outcome, OutOfTime
from gbn_keras.attacks.check import distances
from gbn_keras.attacks.eight_bit import on_levels
from gbn_keras.attacks.homing import Donors, Homing
from gbn_keras.attacks.padding import filled, in_few_sizes, padded_size
from gbn_keras.calling.classifier import Classifier
from gbn_keras.threat import NORMS

HALVINGS = 8
MOST_TARGETS = 20


def _logits(victim: Classifier, points: np.ndarray) -> np.ndarray:
    return victim.predict_logits(filled(points, padded_size(len(points))))[: len(points)]


def _least_lead(victim: Classifier, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Safe from rounding, but small beside the margin of an image that is near the boundary."""
    logits = _logits(victim, images)
    safe = losses.SAFE_LEAD * np.abs(logits).max(1)
    return np.clip(-0.003 * losses.leads(logits, labels), safe / 10, safe)


def drawn_in(
    victim: Classifier, norm: str, images: np.ndarray, labels: np.ndarray, found: np.ndarray
) -> np.ndarray:
    """The examples, each as far along the line to its image as it still fools the model."""
    nearest, lengths = found.copy(), distances(norm, found, images)[:, None]
    low, high = np.zeros_like(lengths), np.ones_like(lengths)
    least = _least_lead(victim, images, labels)
    for _ in range(HALVINGS):
        share = ((low + high) / 2).astype("float32")
        points = images + share * (found - images)
        if victim.is_eight_bit:
            radius = (share * lengths).astype("float32")
            points = in_few_sizes(on_levels, NORMS[norm], images, points, radius)
        fools = (losses.leads(_logits(victim, points), labels) > least)[:, None]
        nearest = np.where(fools, points, nearest)
        low, high = np.where(fools, low, share), np.where(fools, share, high)
    return nearest


@dataclass(frozen=True, kw_only=True)
class SmallestRadius(Attack):
    """Bisects each image's radius. `radius` is only the first guess.

    Args:
        rounds: Radii tried for each image.
        guides: Taken in turn. Without any, it only draws images of other classes in.
        known: An example for each image, or the image itself.
    """

    rounds: int = 10
    guides: tuple[str, ...] = ("model",)
    samples: int = 1
    donors: Donors | None = field(default=None, compare=False, repr=False)
    known: np.ndarray | None = field(default=None, compare=False, repr=False)

    def _attacks(self, guide: str, number: int) -> list[Homing]:
        """One that is exact on a linear model, one from afar, and one from the best example."""
        base = Homing(
            self.norm,
            self.radius,
            guide=guide,
            samples=self.samples,
            seed=self.seed + number,
            donors=self.donors,
        )
        return [
            dataclasses.replace(base, steps=1, softness=0.0, ranks=tuple(range(MOST_TARGETS))),
            dataclasses.replace(
                base,
                steps=15,
                ranks=(number % 3,),
                widening=2.0,
                start="donor" if number % 2 else "image",
            ),
            dataclasses.replace(base, steps=15, stride=0.5),
        ]

    def cost(self, victim: Classifier) -> float:
        return self.rounds * sum(each.cost(victim) for each in self._attacks("model", 0))

    def run(
        self, victim: Classifier, images: np.ndarray, labels: np.ndarray, on_progress: OnProgress
    ) -> Outcome:
        best, high = images.copy(), np.full(len(images), np.inf)
        least = _least_lead(victim, images, labels)

        def offer(points: np.ndarray) -> None:
            rows = np.flatnonzero(losses.leads(_logits(victim, points), labels) > least)
            if len(rows):
                nearer = drawn_in(victim, self.norm, images[rows], labels[rows], points[rows])
                lengths = distances(self.norm, nearer, images[rows])
                wins = lengths < high[rows]
                best[rows[wins]], high[rows[wins]] = nearer[wins], lengths[wins]

        offer(images if self.known is None else self.known)
        if self.donors is not None:
            apart = np.square(self.donors.images).sum(1) - 2 * images @ self.donors.images.T
            apart[self.donors.classes == labels[:, None]] = np.inf
            offer(self.donors.images[apart.argmin(1)])
        low = np.zeros(len(images))
        whole = np.linalg.norm(np.ones(images.shape[1]), self.geometry.order)
        for number, guide in zip(range(self.rounds), itertools.cycle(self.guides)):
            # A failure proves little, so a bound that an example has passed is dropped.
            low = np.where(low < high, low, 0.7 * high)
            guess = np.minimum(np.maximum(4 * low, self.radius), whole)
            radii = np.where(high < np.inf, np.where(low > 0, (low + high) / 2, 0.7 * high), guess)
            radii = np.minimum(radii, guess) if number == 0 else radii
            for place, attack in enumerate(self._attacks(guide, number)):
                rows = np.flatnonzero(high > radii)
                if not len(rows) or (place == 2 and not len(rows := rows[high[rows] < np.inf])):
                    continue
                known = best[rows] if place == 2 else None
                points = images.copy()
                points[rows] = attack.search(
                    victim, images[rows], labels[rows], radii[rows], lambda _: None, known
                ).images
                offer(points)
            low = np.where(high > radii, radii, low)
            try:
                on_progress((number + 1) / self.rounds)
            except OutOfTime:
                return Outcome(best, is_finished=False)
        return Outcome(best)
