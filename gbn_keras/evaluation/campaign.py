"""Runs a suite's stages over the images, in pieces that can be stored and replayed."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gbn_keras.attacks import Attack
from gbn_keras.attacks.check import is_adversarial
from gbn_keras.attacks.victim import Victim
from gbn_keras.evaluation.report import AttackResult
from gbn_keras.evaluation.suites import Stage

PIECE = 256  # examples


class Finding(NamedTuple):
    """What one attack found on one piece."""

    rows: np.ndarray
    images: np.ndarray
    without_start: int


class Journal(Protocol):
    """Where findings come from. It may remember them, or share the work among machines."""

    slots: int  # jobs that it can run at once

    def findings(self, jobs: dict[str, Callable[[], Finding]]) -> list[Finding]:
        """Each job's result. The jobs are independent, and equal names mean equal work."""


class Forgetful:
    slots = 1

    def findings(self, jobs: dict[str, Callable[[], Finding]]) -> list[Finding]:
        return [job() for job in jobs.values()]


class Assignment(NamedTuple):
    stage: Stage
    source: Victim  # what the stage attacks; the judge may be another


@dataclass
class Campaign:
    """One evaluation's attacks, and what they have broken so far.

    Attributes:
        judge: The model whose answers decide.
        on_progress: Told a label, the work done and the work left, in passes through the model.
    """

    judge: Victim
    images: np.ndarray
    labels: np.ndarray
    is_correct: np.ndarray
    plan: list[Assignment]
    is_cascade: bool
    seed: int
    batch_size: int
    journal: Journal
    on_progress: Callable[[str, float, float], None]

    def __post_init__(self) -> None:
        norms = dict.fromkeys(stage.norm for stage, _ in self.plan)
        self.survives = {norm: self.is_correct.copy() for norm in norms}
        self.adversarial = {norm: self.images.copy() for norm in norms}
        self.broken: dict[tuple[str, str], np.ndarray] = {}
        self.without_start: dict[tuple[str, str], int] = {}
        self.results: list[AttackResult] = []
        self.work_done = 0.0

    def run(self) -> None:
        for position, (stage, source) in enumerate(self.plan):
            if stage.follows is None or self.broken[stage.norm, stage.follows].any():
                self._run_stage(stage, source, later=self.plan[position + 1 :])

    def _targets(self, stage: Stage) -> np.ndarray:
        wanted = (self.survives[stage.norm] if self.is_cascade else self.is_correct).copy()
        wanted[stage.most_examples or len(wanted) :] = False
        return wanted

    def _run_stage(self, stage: Stage, source: Victim, later: list[Assignment]) -> None:
        key, targets = (stage.norm, stage.name), self._targets(stage)
        broken = np.zeros_like(targets)
        before = int(self.survives[stage.norm].sum())
        for number, attack in enumerate(stage.attacks):
            # At most this much: images that fall on the way are spared the rest.
            work_later = sum(
                each.cost(victim) * self._targets(coming).sum()
                for coming, victim in later
                for each in coming.attacks
            ) + targets.sum() * sum(each.cost(source) for each in stage.attacks[number + 1 :])
            name = f"{stage.norm}-{stage.name}-{number}"
            rows = np.flatnonzero(targets & ~broken)
            for finding in self._attack(name, stage, attack, source, rows, float(work_later)):
                broken[self._accept(attack, finding)] = True
                self.without_start[key] = self.without_start.get(key, 0) + finding.without_start
        count = min(stage.most_examples or len(targets), len(targets))
        self.broken[key] = broken
        self.results.append(
            AttackResult(
                *key,
                access=stage.access,
                accuracy=float((targets & ~broken)[:count].mean()),
                examples=count,
                added=before - int(self.survives[stage.norm].sum()),
                settings=[_settings(attack) for attack in stage.attacks],
            )
        )

    def _attack(
        self,
        name: str,
        stage: Stage,
        attack: Attack,
        source: Victim,
        rows: np.ndarray,
        later: float,
    ) -> list[Finding]:
        cost, start, label = attack.cost(source), self.work_done, f"{stage.norm} {stage.name}"
        size = min(PIECE, max(math.ceil(len(rows) / self.journal.slots), 1))
        pieces = {
            f"{name}-{zlib.crc32(rows[at : at + size].astype('int64').data):08x}-{at}": rows[
                at : at + size
            ]
            for at in range(0, len(rows), size)
        }
        progress = dict.fromkeys(pieces, 0.0)

        def job(key: str) -> Finding:
            piece = pieces[key]

            def on_progress(share: float) -> None:
                progress[key] = share * len(piece)
                done = sum(progress.values())
                self.on_progress(label, start + cost * done, later + cost * (len(rows) - done))

            seed = zlib.crc32(f"{self.seed}-{key}".encode())
            batch_size = min(attack.batch_size, self.batch_size)
            seeded = dataclasses.replace(attack, seed=seed, batch_size=batch_size)
            outcome = seeded.run(source, self.images[piece], self.labels[piece], on_progress)
            wins = self._check(attack, piece, outcome.images)
            return Finding(piece[wins], outcome.images[wins], outcome.without_start)

        findings = self.journal.findings({key: functools.partial(job, key) for key in pieces})
        self.work_done += cost * sum(progress.values())
        return findings

    def _check(self, attack: Attack, rows: np.ndarray, found: np.ndarray) -> np.ndarray:
        return is_adversarial(
            self.judge, attack.norm, attack.radius, self.images[rows], self.labels[rows], found
        )

    def _accept(self, attack: Attack, finding: Finding) -> np.ndarray:
        """Records a finding's examples, and returns their rows."""
        is_new = self.survives[attack.norm][finding.rows]
        self.adversarial[attack.norm][finding.rows[is_new]] = finding.images[is_new]
        self.survives[attack.norm][finding.rows] = False
        return finding.rows


def _settings(attack: Attack) -> dict[str, object]:
    hidden = ("norm", "radius", "seed", "batch_size")
    options = {
        name: value
        for name, value in vars(attack).items()
        if name not in hidden and not callable(value)
    }
    return {"attack": type(attack).__name__, **options}
