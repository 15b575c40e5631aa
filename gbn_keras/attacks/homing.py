"""The suites' main attack: short runs from unlike starts, in a ball that shrinks to the real one.

A trained model bends its gradients near the image, so a run that arrives from further out, or from
an image of another class, finds what a longer one from the image does not. The loop is in Python:
one trace of each guide then serves every norm, start and length.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Attack, OnProgress, Outcome, OutOfTime
from gbn_keras.attacks.check import distances, pulled_inside
from gbn_keras.attacks.eight_bit import on_levels
from gbn_keras.attacks.guides import UNTARGETED, bearing
from gbn_keras.attacks.iterative import likeliest_rivals
from gbn_keras.attacks.padding import filled, in_few_sizes, padded_size
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.threat import L1, L2, Norm
from gbn_keras.threat.solvers import row_sum, without_nan

# The share of a run after which its ball is the real one.
LANDING = 0.45
FIRST_STEP = {"l1": 0.7, "l2": 1.2, "linf": 1.5}  # in radii
LAST_STEP = 0.02  # as a share of the first


class Donors(NamedTuple):
    """Images to start from, and the classes that the model gives them."""

    images: np.ndarray
    classes: np.ndarray


class Runs(NamedTuple):
    """A row for each run."""

    owners: np.ndarray  # the image that it attacks
    aims: np.ndarray
    points: np.ndarray  # where it starts


@dataclass(frozen=True, kw_only=True)
class Homing(Attack):
    """
    Args:
        steps: In one run. The last goes to the point that would be best if the model were linear.
        ranks: The wrong classes to aim at, 0 being the likeliest. By default one run aims at any.
        start: `"image"`, `"noise"`, or `"donor"`: the nearest image of the aimed class.
        widening: The first ball, in radii. It also holds the start.
        guide: `"model"`, `"smoothed"`, `"soft-gates"`, `"surrogate"`, or one of `guides.DETOURS`.
        softness: How far the guide is softened at first. It ends as the true gradient.
        is_sparse: Whether a step in l1 moves only the steepest pixels.
        stride: Scales the steps.
        samples: For a random model, the passes over which each step is averaged.
    """

    steps: int = 25
    ranks: tuple[int, ...] = ()
    start: str = "image"
    widening: float = 1.0
    guide: str = "model"
    softness: float = 0.25
    is_sparse: bool = False
    stride: float = 1.0
    samples: int = 1
    donors: Donors | None = field(default=None, compare=False, repr=False)

    @property
    def access(self) -> str:  # type: ignore[override]
        return {"soft-gates": "gate-aware", "surrogate": "transfer"}.get(self.guide, "white-box")

    @property
    def _passes_per_step(self) -> int:
        return self.samples * (4 if self.guide in ("soft-gates", "surrogate") else 3)

    def cost(self, victim: Classifier) -> float:
        aims = sum(rank < victim.num_classes - 1 for rank in self.ranks) if self.ranks else 1
        return self.restarts * aims * (self.steps + 1) * self._passes_per_step

    def run(
        self, victim: Classifier, images: np.ndarray, labels: np.ndarray, on_progress: OnProgress
    ) -> Outcome:
        return self.search(victim, images, labels, np.full(len(images), self.radius), on_progress)

    def search(
        self,
        victim: Classifier,
        images: np.ndarray,
        labels: np.ndarray,
        radii: np.ndarray,
        on_progress: OnProgress,
        known: np.ndarray | None = None,
    ) -> Outcome:
        """With a radius for each image. From `known` examples, it aims at their classes instead."""
        walk = _Walk(self, victim, images, labels, radii)
        if known is not None:
            columns = [victim.predict_logits(known).argmax(1)]
        elif self.ranks:
            rivals = likeliest_rivals(victim.predict_logits(images), labels, max(self.ranks) + 1)
            columns = [rivals[rank] for rank in self.ranks if rank < len(rivals)]
        else:
            columns = [np.full(len(images), UNTARGETED)]
        aims = np.tile(np.ravel(columns), self.restarts).astype("int32")
        waiting, size = np.arange(len(aims)), min(self.batch_size, victim.batch_size)
        try:
            while len(waiting := waiting[~walk.is_done[waiting % len(images)]]):
                batch, waiting = waiting[:size], waiting[size:]
                owners = batch % len(images)
                starts = walk.starts(owners, aims[batch]) if known is None else known[owners]
                for share in walk.advance(Runs(owners, aims[batch], starts)):
                    on_progress(1 - (len(waiting) + (1 - share) * len(batch)) / len(aims))
        except OutOfTime:
            return walk.outcome()._replace(is_finished=False)
        return walk.outcome()


class _Walk:
    """One call of the attack: each image's best point, and the runs that improve on it."""

    def __init__(
        self,
        attack: Homing,
        victim: Classifier,
        images: np.ndarray,
        labels: np.ndarray,
        radii: np.ndarray,
    ) -> None:
        self.attack, self.victim, self.images = attack, victim, images
        self.labels, self.radii = labels.astype("int32"), radii
        self.random = np.random.default_rng(attack.seed)
        self.best, self.margins = images.copy(), np.full(len(images), -np.inf)
        self.is_done, self.passes = np.zeros(len(images), bool), np.zeros(len(images))

    def outcome(self) -> Outcome:
        found = pulled_inside(self.attack.norm, self.radii, self.images, self.best)
        return Outcome(found, passes=self.passes)

    def starts(self, owners: np.ndarray, aims: np.ndarray) -> np.ndarray:
        attack, images = self.attack, self.images[owners]
        if attack.start == "image":
            return images
        reach = (attack.widening * self.radii[owners, None]).astype("float32")
        noise = self.random.standard_normal(images.shape, "float32")
        if attack.norm == "linf":
            noise = reach * (2 * self.random.random(images.shape, "float32") - 1)
        points = in_few_sizes(_projected, attack.geometry, images, images + noise, reach)
        if attack.start == "noise" or attack.donors is None:
            return points
        others, classes = attack.donors
        apart = np.square(others).sum(1) - 2 * images @ others.T
        if attack.restarts > 1:
            apart = self.random.random(apart.shape)
        is_fit = np.where(
            aims[:, None] < 0, classes != self.labels[owners, None], classes == aims[:, None]
        )
        nearest = others[np.where(is_fit, apart, np.inf).argmin(1)]
        return np.where(is_fit.any(1, keepdims=True), nearest, points)

    def advance(self, runs: Runs) -> Iterator[float]:
        """Takes the runs to their end, and yields the share of it that is done."""
        attack, images = self.attack, self.images[runs.owners]
        radius = self.radii[runs.owners, None].astype("float32")
        first = np.maximum(
            distances(attack.norm, runs.points, images)[:, None], attack.widening * radius
        )
        excess = (first / np.maximum(radius, 1e-30)).astype("float32")
        for index in range(attack.steps + 1):
            decay = (1 + math.cos(math.pi * index / attack.steps)) / 2
            gradient, logits = self._bearing(runs, attack.softness * decay)
            self._keep_better(runs, images, radius, logits)
            yield (index + 1) / (attack.steps + 1)
            going = ~self.is_done[runs.owners]
            if not going.any() or index == attack.steps:
                return
            if not going.all():
                runs = Runs(*(each[going] for each in runs))
                images, radius, excess, gradient = (
                    e[going] for e in (images, radius, excess, gradient)
                )
            if index == attack.steps - 1:
                points = in_few_sizes(_linear_optimum, attack.geometry, images, gradient, radius)
            else:
                reach = radius * excess ** np.float32(
                    max(1 - (index + 1) / (LANDING * attack.steps), 0)
                )
                size = np.full_like(
                    reach, attack.stride * FIRST_STEP[attack.norm] * (decay + LAST_STEP)
                )
                move = sparse_step if attack.is_sparse and attack.norm == "l1" else dense_step
                points = in_few_sizes(
                    move, attack.geometry, images, runs.points, gradient, reach, size
                )
            runs = runs._replace(points=points)

    def _bearing(self, runs: Runs, softness: float) -> tuple[np.ndarray, np.ndarray]:
        """The mean gradient, and the logits of each of the samples."""
        attack, count = self.attack, len(runs.owners)
        size = min(padded_size(count), attack.batch_size, self.victim.batch_size)
        given = (runs.points, self.labels[runs.owners], runs.aims)
        points, labels, aims = (filled(each, size) for each in given)
        gradient, logits = np.zeros_like(runs.points), []
        for _ in range(attack.samples):
            found = bearing(self.victim, attack.guide, points, labels, aims, softness)
            gradient += ops.convert_to_numpy(found.gradient)[:count]
            logits.append(ops.convert_to_numpy(found.logits)[:count])
        np.add.at(self.passes, runs.owners, attack._passes_per_step)
        return gradient, np.stack(logits)

    def _keep_better(
        self, runs: Runs, images: np.ndarray, radius: np.ndarray, logits: np.ndarray
    ) -> None:
        attack, points, labels = self.attack, runs.points, self.labels[runs.owners]
        lengths = np.linalg.norm(points - images, attack.geometry.order, axis=1)
        is_inside = lengths <= radius[:, 0] * (1 + 2e-5) + 1e-7
        if self.victim.is_eight_bit:
            # Only a point that fools the model is worth a pass after rounding.
            rows = np.flatnonzero(is_inside & (losses.leads(logits, labels).mean(0) > 0))
            if len(rows):
                points = points.copy()
                points[rows] = in_few_sizes(
                    on_levels, attack.geometry, images[rows], points[rows], radius[rows]
                )
                logits[:, rows] = self.victim.predict_logits(points[rows])
        margins = np.nan_to_num(losses.leads(logits, labels).mean(0), nan=-np.inf)
        is_safe = losses.is_safely_wrong(logits, labels).min(0)
        for row in np.flatnonzero(is_inside & (margins > self.margins[runs.owners])):
            owner = runs.owners[row]
            if margins[row] > self.margins[owner] and not self.is_done[owner]:
                self.best[owner], self.margins[owner] = points[row], margins[row]
                self.is_done[owner] = is_safe[row] and attack.early_stop


@backend.fused
def _projected(norm: type[Norm], images: Tensor, points: Tensor, radius: Tensor) -> Tensor:
    return norm.project(points, images, radius)


@backend.fused
def _linear_optimum(norm: type[Norm], images: Tensor, gradient: Tensor, radius: Tensor) -> Tensor:
    return norm.best_point(without_nan(gradient), images, radius)


@backend.fused
def dense_step(
    norm: type[Norm], images: Tensor, points: Tensor, gradient: Tensor, reach: Tensor, size: Tensor
) -> Tensor:
    gradient, length, stepper = without_nan(gradient), reach, norm
    if norm is L1:
        # A dense step, of which the projection keeps the pixels that matter.
        length, stepper = ops.maximum(L2.measure(points - images), 0.3 * ops.sqrt(reach)), L2
    return norm.project(
        points + size * length * stepper.direction(gradient, points, reach), images, reach
    )


@backend.fused
def sparse_step(
    norm: type[Norm], images: Tensor, points: Tensor, gradient: Tensor, reach: Tensor, size: Tensor
) -> Tensor:
    changed = row_sum(ops.cast(ops.abs(points - images) > 1e-5, "float32"))
    spread = ops.maximum(ops.maximum(changed / 1.5, reach), 1.0)
    return L1.project(
        points + size * reach * L1.direction(without_nan(gradient), points, spread), images, reach
    )
