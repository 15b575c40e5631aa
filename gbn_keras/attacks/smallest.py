"""Makes an adversarial example smaller, and searches for each image's smallest one."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

from gbn_keras.attacks import losses
from gbn_keras.attacks.base import (
    NO_HINTS,
    Attack,
    Hints,
    OnProgress,
    Outcome,
    OutOfTime,
    unobserved,
)
from gbn_keras.attacks.check import distances
from gbn_keras.attacks.eight_bit import rounded
from gbn_keras.attacks.gradient import as_gradient, single
from gbn_keras.attacks.padding import filled, padded_size
from gbn_keras.attacks.shrinking_pgd import ShrinkingPGD
from gbn_keras.attacks.starts import StartingImages
from gbn_keras.calling.classifier import Classifier
from gbn_keras.gradients import Averaged, Exact, Gradient

HALVINGS = 8
MOST_TARGETS = 20


def _logits(classifier: Classifier, points: np.ndarray) -> np.ndarray:
    """A random model's mean, since a bisection would otherwise keep its lucky draws."""
    padded = filled(points, padded_size(len(points)))
    passes = [classifier.predict_logits(padded) for _ in range(classifier.votes)]
    return np.mean(passes, axis=0)[: len(points)]


def _least_lead(classifier: Classifier, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Safe from rounding, but small beside the margin of an image that is near the boundary."""
    logits = _logits(classifier, images)
    safe = losses.SAFE_LEAD * np.abs(logits).max(1)
    return np.clip(-0.003 * losses.leads(logits, labels), safe / 10, safe)


def shrunk(
    classifier: Classifier, norm: str, images: np.ndarray, labels: np.ndarray, found: np.ndarray
) -> np.ndarray:
    """The examples, each as far along the line to its image as it still fools the model."""
    nearest, lengths = found.copy(), distances(norm, found, images)[:, None]
    low, high = np.zeros_like(lengths), np.ones_like(lengths)
    least = _least_lead(classifier, images, labels)
    for _ in range(HALVINGS):
        share = ((low + high) / 2).astype("float32")
        points = images + share * (found - images)
        if classifier.is_eight_bit:
            points = rounded(norm, images, points, share * lengths)
        fools = (losses.leads(_logits(classifier, points), labels) > least)[:, None]
        nearest = np.where(fools, points, nearest)
        low, high = np.where(fools, low, share), np.where(fools, share, high)
    return nearest


@dataclass(frozen=True, kw_only=True)
class SmallestRadius(Attack):
    """Bisects each image's radius. `radius` is only the first guess.

    Args:
        rounds: Radii tried for each image.
        gradients: Taken in turn. Without any, it only shrinks images of other classes.
    """

    rounds: int = 10
    gradients: tuple[Gradient, ...] = (Exact(),)

    is_within_radius = False
    is_thread_safe = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "gradients", tuple(map(as_gradient, self.gradients)))

    def averaged(self, samples: int) -> Self:
        gradients = tuple(Averaged(single(each), samples) for each in self.gradients)
        return dataclasses.replace(self, gradients=gradients)

    def _attacks(self, gradient: Gradient, number: int) -> list[ShrinkingPGD]:
        """One that is exact on a linear model, one from afar, and one from the best example."""
        make = functools.partial(ShrinkingPGD, self.norm, self.radius, seed=self.seed + number)
        start = "other-class" if number % 2 else "image"
        return [
            make(steps=1, gradient=gradient.faded(0.0), ranks=tuple(range(MOST_TARGETS))),
            make(steps=15, gradient=gradient, ranks=(number % 3,), start=start, start_radius=2.0),
            make(steps=15, gradient=gradient, start="known", step_size=0.5),
        ]

    def cost(self, classifier: Classifier) -> float:
        first = self.gradients[0] if self.gradients else Exact()
        return self.rounds * sum(each.cost(classifier) for each in self._attacks(first, 0))

    def run(
        self,
        classifier: Classifier,
        images: np.ndarray,
        labels: np.ndarray,
        on_progress: OnProgress = unobserved,
        hints: Hints = NO_HINTS,
    ) -> Outcome:
        best, high = images.copy(), np.full(len(images), np.inf)
        least = _least_lead(classifier, images, labels)

        def offer(points: np.ndarray) -> None:
            rows = np.flatnonzero(losses.leads(_logits(classifier, points), labels) > least)
            if len(rows):
                nearer = shrunk(classifier, self.norm, images[rows], labels[rows], points[rows])
                lengths = distances(self.norm, nearer, images[rows])
                wins = lengths < high[rows]
                best[rows[wins]], high[rows[wins]] = nearer[wins], lengths[wins]

        pool = hints.starting_images or StartingImages(
            images, _logits(classifier, images).argmax(1)
        )
        offer(images if hints.known is None else hints.known)
        offer(pool.nearest(images, labels, np.full_like(labels, losses.UNTARGETED)))
        low = np.zeros(len(images))
        whole = np.linalg.norm(np.ones(images.shape[1]), self.geometry.order)
        for number, gradient in zip(range(self.rounds), itertools.cycle(self.gradients)):
            # A failure proves little, so a bound that an example has passed is dropped.
            low = np.where(low < high, low, 0.7 * high)
            guess = np.minimum(np.maximum(4 * low, self.radii(hints, len(images))), whole)
            radii = np.where(high < np.inf, np.where(low > 0, (low + high) / 2, 0.7 * high), guess)
            radii = np.minimum(radii, guess) if number == 0 else radii
            for attack in self._attacks(gradient, number):
                is_open = high > radii
                rows = np.flatnonzero(
                    is_open & (high < np.inf) if attack.start == "known" else is_open
                )
                if not len(rows):
                    continue
                points, given = images.copy(), Hints(radii[rows], best[rows], pool)
                points[rows] = attack.run(
                    classifier, images[rows], labels[rows], hints=given
                ).images
                offer(points)
            low = np.where(high > radii, radii, low)
            try:
                on_progress((number + 1) / self.rounds)
            except OutOfTime:
                return Outcome(best, is_finished=False)
        return Outcome(best)
