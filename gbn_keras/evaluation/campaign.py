"""Runs a suite's stages over the images, in pieces that can be stored and replayed."""

import contextvars
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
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
        is_concurrent: Whether the norms run side by side. Their results do not depend on it.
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
    is_concurrent: bool = False

    def __post_init__(self) -> None:
        norms = dict.fromkeys(stage.norm for stage, _ in self.plan)
        self.survives = {norm: self.is_correct.copy() for norm in norms}
        self.adversarial = {norm: self.images.copy() for norm in norms}
        self.broken: dict[tuple[str, str], np.ndarray] = {}
        self.without_start: dict[tuple[str, str], int] = {}
        self._results: dict[str, list[AttackResult]] = {norm: [] for norm in norms}
        self._plans = {norm: [a for a in self.plan if a.stage.norm == norm] for norm in norms}
        self._work_done = dict.fromkeys(norms, 0.0)
        self._work_left = {norm: self._most_work(plan) for norm, plan in self._plans.items()}
        self._is_cancelled = False

    @property
    def results(self) -> list[AttackResult]:
        return [row for rows in self._results.values() for row in rows]

    def run(self) -> None:
        if not self.is_concurrent or len(self._plans) < 2:
            for norm in self._plans:
                self._run_norm(norm)
            return
        with ThreadPoolExecutor(len(self._plans)) as threads:
            try:
                # The caller's routing must reach the attacks as it reaches the clean pass.
                runs = [
                    threads.submit(contextvars.copy_context().run, self._run_norm, norm)
                    for norm in self._plans
                ]
                for finished in wait(runs, return_when=FIRST_EXCEPTION).done:
                    finished.result()
            finally:
                self._is_cancelled = True

    def _run_norm(self, norm: str) -> None:
        plan = self._plans[norm]
        for position, (stage, source) in enumerate(plan):
            if stage.follows is None or self.broken[norm, stage.follows].any():
                self._run_stage(stage, source, later=plan[position + 1 :])
        self._work_left[norm] = 0.0

    def _most_work(self, plan: list[Assignment]) -> float:
        """Images that fall on the way are spared the rest."""
        return float(
            sum(
                attack.cost(victim) * self._targets(stage).sum()
                for stage, victim in plan
                for attack in stage.attacks
            )
        )

    def _targets(self, stage: Stage) -> np.ndarray:
        wanted = (self.survives[stage.norm] if self.is_cascade else self.is_correct).copy()
        wanted[stage.most_examples or len(wanted) :] = False
        return wanted

    def _run_stage(self, stage: Stage, source: Victim, later: list[Assignment]) -> None:
        key, targets = (stage.norm, stage.name), self._targets(stage)
        broken = np.zeros_like(targets)
        before = int(self.survives[stage.norm].sum())
        for number, attack in enumerate(stage.attacks):
            work_later = self._most_work(later) + targets.sum() * sum(
                each.cost(source) for each in stage.attacks[number + 1 :]
            )
            name = f"{stage.norm}-{stage.name}-{number}"
            rows = np.flatnonzero(targets & ~broken)
            for finding in self._attack(name, stage, attack, source, rows, float(work_later)):
                broken[self._accept(attack, finding)] = True
                self.without_start[key] = self.without_start.get(key, 0) + finding.without_start
        count = min(stage.most_examples or len(targets), len(targets))
        self.broken[key] = broken
        self._results[stage.norm].append(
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
        norm, cost, start = stage.norm, attack.cost(source), self._work_done[stage.norm]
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
                if self._is_cancelled:
                    raise CancelledError
                progress[key] = share * len(piece)
                done = sum(progress.values())
                self._work_done[norm] = start + cost * done
                self._work_left[norm] = later + cost * (len(rows) - done)
                totals = (sum(work.values()) for work in (self._work_done, self._work_left))
                self.on_progress(f"{norm} {stage.name}", *totals)

            seed = zlib.crc32(f"{self.seed}-{key}".encode())
            batch_size = min(attack.batch_size, self.batch_size)
            seeded = dataclasses.replace(attack, seed=seed, batch_size=batch_size)
            outcome = seeded.run(source, self.images[piece], self.labels[piece], on_progress)
            wins = self._check(attack, piece, outcome.images)
            return Finding(piece[wins], outcome.images[wins], outcome.without_start)

        return self.journal.findings({key: functools.partial(job, key) for key in pieces})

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
