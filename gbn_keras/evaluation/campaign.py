"""Walks a plan's stages over the images, and does the work that the record does not yet hold."""

import contextvars
import functools
import itertools
import math
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

from gbn_keras import backend
from gbn_keras.attacks.base import OutOfTime
from gbn_keras.attacks.smallest import SmallestRadius
from gbn_keras.evaluation.case import Case
from gbn_keras.evaluation.jobs import Job
from gbn_keras.evaluation.journal import Finding, Journal
from gbn_keras.evaluation.planning import Plan
from gbn_keras.evaluation.record import Attempt
from gbn_keras.evaluation.suites import Stage

LEAST_PATIENCE = 6  # images


@dataclass
class Course:
    """How one stage went, as the record has it. The masks are over all images."""

    stage: Stage
    targets: np.ndarray  # standing as it began
    attacked: np.ndarray
    broken: np.ndarray
    passes: float = 0.0
    without_start: int = 0
    untried: int = 0  # images that it should have met, for which there was no time


@dataclass
class Campaign:
    """
    Attributes:
        on_progress: Told a label, the work done and the work left, in passes through the model.
        deadline: In monotonic seconds.
    """

    case: Case
    plan: Plan
    seed: int
    journal: Journal
    on_progress: Callable[[str, float, float], None]
    deadline: float = math.inf
    courses: dict[str, list[Course]] = field(default_factory=dict)

    def run(self) -> None:
        norms = dict.fromkeys(stage.norm for stage, _ in self.plan.stages)
        self.courses = {norm: [] for norm in norms}
        self._done, self._left = dict.fromkeys(norms, 0.0), dict.fromkeys(norms, 0.0)
        self._is_cancelled = self._is_out_of_time = False
        walks = [self._walk(norm) for norm in norms]
        # One attack leaves a CPU's cores idle between kernels, and another norm's can fill them.
        may_overlap = self.plan.is_thread_safe and self.journal.slots == 1
        if len(walks) < 2 or not may_overlap or not backend.has_spare_cores():
            # A stage in every norm before the next, so that a budget is shared among them.
            for _ in itertools.zip_longest(*walks):
                pass
            return
        with ThreadPoolExecutor(len(walks)) as threads:
            try:
                # The caller's routing must reach the attacks as it reaches the clean pass.
                runs = [threads.submit(contextvars.copy_context().run, _exhaust, w) for w in walks]
                for finished in wait(runs, return_when=FIRST_EXCEPTION).done:
                    finished.result()
            finally:
                self._is_cancelled = True

    def _walk(self, norm: str) -> Iterator[None]:
        """Depends on the record only through earlier stages, so a repeat takes the same path."""
        standing, courses = self.case.is_correct.copy(), self.courses[norm]
        margins = np.full(len(standing), -np.inf)
        stages = [(stage, jobs) for stage, jobs in self.plan.stages if stage.norm == norm]
        for place, (stage, jobs) in enumerate(stages):
            followed = [each for each in courses if each.stage.name == stage.follows]
            if stage.follows and not any(each.broken.any() for each in followed):
                continue
            self._left[norm] = standing.sum() * sum(
                later.share * job.attack.cost(job.source)
                for later, own in stages[place:]
                for job in own
            )
            is_cascade = self.plan.suite.is_cascade and stage.is_within_radius
            targets = (standing if is_cascade else self.case.is_correct).copy()
            targets[stage.most_examples or len(targets) :] = False
            course = Course(stage, targets, np.zeros_like(targets), np.zeros_like(targets))
            for job in jobs:
                self._follow(course, job, margins)
            if self.plan.suite.is_adaptive:
                # A shorter form of the stage, as another suite has it, counts for it too.
                is_own = self.case.smallest(norm).attacks == stage.name
                course.broken |= targets & is_own & self.case.is_broken(norm, jobs[0].attack.radius)
            courses.append(course)
            standing &= ~course.broken
            yield
        self._left[norm] = 0.0

    def _follow(self, course: Course, job: Job, margins: np.ndarray) -> None:
        """Attacks the images nearest to falling first, until the stage's patience runs out."""
        stage = course.stage
        rows = np.flatnonzero(course.targets & ~course.broken)
        if self.plan.suite.is_adaptive:
            rows = rows[np.argsort(-margins[rows], kind="stable")]
        patience = len(rows)
        # A margin is inf where a journal has not kept it, and then ranks nothing.
        if stage.patience is not None and not np.isposinf(margins[rows]).all():
            patience = max(LEAST_PATIENCE, math.ceil(stage.patience * len(rows)))
        begin, end = 0, min(patience, len(rows))
        while begin < end:
            attempts = self._attempts(course, job, rows[begin:end])
            window, begin = range(begin, end), end
            for place in window:
                if (attempt := attempts.get(rows[place])) is None:
                    # Other work in the record has broken it, so it has not resisted.
                    end = min(end + (not self._is_out_of_time), len(rows))
                    continue
                course.attacked[attempt.row], course.broken[attempt.row] = True, attempt.broke
                course.passes += attempt.passes
                course.without_start += attempt.without_start
                margins[attempt.row] = max(margins[attempt.row], attempt.margin)
                end = min(max(place + 1 + patience, end), len(rows)) if attempt.broke else end
        course.untried = max(course.untried, len(self._missing(course, job, rows[:end])))

    def _missing(self, course: Course, job: Job, rows: np.ndarray) -> np.ndarray:
        case, attack = self.case, job.attack
        done = case.record.attempts(case.space(attack.norm), attack.radius, job.key(self.seed))
        rows = rows[~np.isin(rows, list(done))]
        if self.plan.suite.is_cascade and course.stage.is_within_radius:
            return rows[~case.is_broken(attack.norm, attack.radius)[rows]]
        return rows

    def _attempts(self, course: Course, job: Job, rows: np.ndarray) -> dict[int, Attempt]:
        """The job's attempts, after it has met those of `rows` that still need it."""
        attack, slots = job.attack, self.journal.slots
        missing, size = (
            self._missing(course, job, rows),
            min(self.case.images.chunk_size, math.ceil(len(rows) / slots)),
        )
        pieces = {}
        for at in range(0, len(rows), size):
            piece = rows[at : at + size][np.isin(rows[at : at + size], missing)]
            # The name seeds the attack, so the figures of old suites hang on its form.
            digest = zlib.crc32(piece.astype("int64").data)
            if len(piece):
                pieces[f"{attack.norm}-{job.stage}-{job.number}-{digest:08x}-{at}"] = piece
        names = list(pieces)
        for at in range(0, len(names), slots):
            if self._is_out_of_time:
                break
            work = {
                n: functools.partial(self._work, job, n, pieces[n]) for n in names[at : at + slots]
            }
            for name, finding in zip(work, self.journal.findings(work), strict=True):  # type: ignore[arg-type]
                self._store(job, pieces[name], finding)
        return self.case.record.attempts(
            self.case.space(attack.norm), attack.radius, job.key(self.seed)
        )

    def _work(self, job: Job, name: str, rows: np.ndarray) -> Finding:
        norm, cost = job.attack.norm, job.attack.cost(job.source) * len(rows)
        done, left = self._done[norm], self._left[norm]

        def on_progress(share: float) -> None:
            if self._is_cancelled:
                raise CancelledError
            if time.monotonic() > self.deadline:
                raise OutOfTime
            self._done[norm], self._left[norm] = done + share * cost, max(left - share * cost, 0)
            self.on_progress(
                f"{norm} {job.stage}", sum(self._done.values()), sum(self._left.values())
            )

        return job.carry_out(
            self.case, rows, zlib.crc32(f"{self.seed}-{name}".encode()), on_progress
        )

    def _store(self, job: Job, rows: np.ndarray, finding: Finding) -> None:
        case, attack, without_start = self.case, job.attack, finding.without_start
        if finding.predicted is None and len(finding.rows):  # From a journal that keeps less.
            finding = case.verified(attack.norm, np.inf, finding.rows, finding.images)
        examples = case.as_examples(attack.norm, job.stage, finding)
        broken = {
            each.row for each in examples if each.distance <= case.judge.allowed(attack.radius)
        }
        margins = np.full(len(rows), np.inf) if finding.margins is None else finding.margins
        passes = (
            np.full(len(rows), attack.cost(job.source))
            if finding.passes is None
            else finding.passes
        )
        attempts = [
            Attempt(
                row, job.stage, row in broken, margin, cost, without_start * (row == rows[0]).item()
            )
            for row, margin, cost in zip(
                rows.tolist(), margins.tolist(), passes.tolist(), strict=True
            )
            if finding.is_finished or (row in broken and not isinstance(attack, SmallestRadius))
        ]
        case.record.add(
            case.space(attack.norm), examples, attack.radius, job.key(self.seed), attempts
        )
        # Machines learn of the deadline from the same findings, and so stop together.
        self._is_out_of_time |= not finding.is_finished


def _exhaust(walk: Iterator[None]) -> None:
    for _ in walk:
        pass
