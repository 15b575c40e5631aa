"""One attack on one piece of the images."""

import dataclasses
import json
import sys
from typing import NamedTuple

import numpy as np

from gbn_keras.attacks import Attack, losses
from gbn_keras.attacks.base import Hints, OnProgress, Outcome, OutOfTime
from gbn_keras.attacks.eight_bit import rounded
from gbn_keras.attacks.smallest import SmallestRadius, shrunk
from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation.case import Case
from gbn_keras.evaluation.journal import Finding

STEPS_OUTWARD = (1.005, 1.02, 1.1, 1.3, 2.0, 4.0)


def settings_of(attack: Attack) -> dict[str, object]:
    return attack.settings()


class Job(NamedTuple):
    """
    Attributes:
        stage: The name under which its results are reported.
        number: Its place in that stage.
        source: What it attacks; the judge may be another.
        helper: Names the twin or surrogate that it uses, if any.
        draws_in: Whether its examples are then made smaller.
    """

    stage: str
    number: int
    attack: Attack
    source: Classifier
    helper: str
    draws_in: bool

    def key(self, seed: int) -> str:
        """Equal keys mean equal work on an image, whichever suite or version asks for it."""
        return json.dumps([self.stage, self.number, settings_of(self.attack), seed, self.helper])

    def carry_out(
        self, case: Case, rows: np.ndarray, seed: int, on_progress: OnProgress
    ) -> Finding:
        images, labels, attack = case.images[rows], case.labels[rows], self.attack
        given = {"seed": seed, "batch_size": min(attack.batch_size, case.judge.batch_size)}
        is_unbounded = isinstance(attack, SmallestRadius)
        known = case.examples(attack.norm, sys.float_info.max, rows) if is_unbounded else None
        attack, hints = dataclasses.replace(attack, **given), Hints(None, known, case.donors)
        try:
            on_progress(0.0)
            outcome = attack.run(self.source, images, labels, on_progress, hints)
        except OutOfTime:
            return Finding(rows[:0], images[:0], 0, rows[:0], is_finished=False)
        radius = np.inf if is_unbounded else attack.radius
        finding = self._verified(case, rows, radius, outcome)
        logits = self.source.predict_logits(np.nan_to_num(outcome.images).clip(0, 1))
        return finding._replace(
            without_start=outcome.without_start,
            margins=np.nan_to_num(losses.leads(logits, labels), nan=np.inf),
            passes=outcome.passes,
            is_finished=outcome.is_finished,
        )

    def _verified(self, case: Case, rows: np.ndarray, radius: float, outcome: Outcome) -> Finding:
        norm, found = self.attack.norm, outcome.images
        is_off_levels = (np.abs(found * 255 - np.rint(found * 255)) > 1e-3).any(1)
        if case.judge.is_eight_bit and is_off_levels.any() and radius < np.inf:
            radii = np.full((len(rows), 1), radius, "float32")
            levels = rounded(norm, case.images[rows], found, radii)
            found = np.where(is_off_levels[:, None], levels, found)
        finding = case.verified(norm, radius, rows, found)
        # A smallest example is on the boundary, which a vote or an export may put further out.
        for factor in STEPS_OUTWARD if radius == np.inf else ():
            images, is_lost = case.images[rows], ~np.isin(rows, finding.rows)[:, None]
            if (is_lost & (found != images)).any():
                further = (images + np.float32(factor) * (outcome.images - images)).clip(0, 1)
                found = np.where(is_lost, further, found)
                finding = case.verified(norm, radius, rows, found)
        if not self.draws_in or not len(finding.rows):
            return finding
        rows = finding.rows
        nearer = shrunk(self.source, norm, case.images[rows], case.labels[rows], finding.images)
        smaller = case.verified(norm, radius, rows, nearer)
        places = np.isin(rows, smaller.rows)
        assert finding.predicted is not None
        finding.images[places], finding.predicted[places] = smaller.images, smaller.predicted
        return finding
