"""One attack of a stage, and how it is run on one batch of images."""

import dataclasses
import json
import sys
from typing import NamedTuple

import numpy as np

from gbn_keras.attacks import Attack, losses
from gbn_keras.attacks.base import Hints, OnProgress, OutOfTime
from gbn_keras.attacks.eight_bit import rounded
from gbn_keras.attacks.smallest import shrunk
from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation.executor import BatchResult
from gbn_keras.evaluation.state import Evaluation, Verified

STEPS_OUTWARD = (1.005, 1.02, 1.1, 1.3, 2.0, 4.0)


class Job(NamedTuple):
    """
    Attributes:
        attacked: What the attack runs on. It may be the source model of the one under evaluation.
        helpers: Names the source model and the surrogate, where the attack uses them.
        place: Of its stage in the suite, and its own in that stage. They seed it.
    """

    attack: Attack
    attacked: Classifier
    helpers: str
    place: tuple[int, int]

    @property
    def cost(self) -> float:
        return self.attack.cost(self.attacked)

    def key(self, seed: int) -> str:
        """Equal keys mean equal work on an image, whichever suite or version asks for it."""
        return json.dumps([self.attack.settings(), seed, self.helpers], sort_keys=True)

    def run(
        self, evaluation: Evaluation, rows: np.ndarray, seed: int, on_progress: OnProgress
    ) -> BatchResult:
        images, labels = evaluation.images[rows], evaluation.labels[rows]
        seeds = np.random.SeedSequence([seed, *self.place, len(rows), *rows.tolist()])
        attack = dataclasses.replace(
            self.attack,
            seed=int(seeds.generate_state(1)[0]),
            batch_size=min(self.attack.batch_size, evaluation.classifier.batch_size),
        )
        hints = Hints(starting_images=evaluation.starting_images)
        if not attack.is_within_radius:
            hints = hints._replace(known=evaluation.examples(attack.norm, sys.float_info.max, rows))
        try:
            on_progress(0.0)
            outcome = attack.run(self.attacked, images, labels, on_progress, hints)
        except OutOfTime:
            nothing = np.zeros(len(rows))
            return BatchResult(rows[:0], images[:0], rows[:0], nothing, nothing, is_finished=False)
        verify = self._within_radius if attack.is_within_radius else self._at_any_distance
        found = verify(evaluation, rows, outcome.images)
        # One pass of a random model cannot tell where its boundary is.
        if len(found.rows) and attack.is_within_radius and evaluation.classifier.votes == 1:
            found = self._made_smaller(evaluation, found)
        logits = self.attacked.predict_logits(np.nan_to_num(outcome.images).clip(0, 1))
        return BatchResult(
            *found,
            margins=np.nan_to_num(losses.leads(logits, labels), nan=np.inf),
            passes=np.full(len(rows), self.cost) if outcome.passes is None else outcome.passes,
            without_start=outcome.without_start,
            is_finished=outcome.is_finished,
        )

    def _within_radius(
        self, evaluation: Evaluation, rows: np.ndarray, found: np.ndarray
    ) -> Verified:
        norm, radius = self.attack.norm, self.attack.radius
        if evaluation.classifier.is_eight_bit:
            is_off_levels = (np.abs(found * 255 - np.rint(found * 255)) > 1e-3).any(1)
            if is_off_levels.any():
                radii = np.full((len(rows), 1), radius, "float32")
                on_levels = rounded(norm, evaluation.images[rows], found, radii)
                found = np.where(is_off_levels[:, None], on_levels, found)
        return evaluation.verified(norm, radius, rows, found)

    def _at_any_distance(
        self, evaluation: Evaluation, rows: np.ndarray, found: np.ndarray
    ) -> Verified:
        """A smallest example is on the boundary, which a vote or an export may put further out."""
        norm, images = self.attack.norm, evaluation.images[rows]
        change = found - images
        verified = evaluation.verified(norm, np.inf, rows, found)
        for factor in STEPS_OUTWARD:
            is_lost = ~np.isin(rows, verified.rows)[:, None]
            if (is_lost & (change != 0)).any():
                found = np.where(is_lost, (images + np.float32(factor) * change).clip(0, 1), found)
                verified = evaluation.verified(norm, np.inf, rows, found)
        return verified

    def _made_smaller(self, evaluation: Evaluation, found: Verified) -> Verified:
        norm, rows = self.attack.norm, found.rows
        nearer = shrunk(
            self.attacked, norm, evaluation.images[rows], evaluation.labels[rows], found.images
        )
        smaller = evaluation.verified(norm, self.attack.radius, rows, nearer)
        places = np.isin(rows, smaller.rows)
        found.images[places], found.predicted[places] = smaller.images, smaller.predicted
        return found
