"""Runs a plan's stages over the images, and does only the work that the record does not hold."""

import contextvars
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

from gbn_keras import backend
from gbn_keras.attacks.base import OutOfTime
from gbn_keras.evaluation.executor import BatchResult, Executor
from gbn_keras.evaluation.jobs import Job
from gbn_keras.evaluation.planning import Plan
from gbn_keras.evaluation.record import Attempt
from gbn_keras.evaluation.state import Evaluation, Verified
from gbn_keras.evaluation.suites import Stage

LEAST_PATIENCE = 6  # images
# Of an image. Larger ones keep the cores busy, and each further attack takes gigabytes.
MOST_VALUES_SIDE_BY_SIDE = 2**16


@dataclass
class StageResult:
    """How one stage went, as the record has it. The masks are over all images."""

    stage: Stage
    targets: np.ndarray  # those that it could attack
    attacked: np.ndarray
    broken: np.ndarray
    passes: float = 0.0
    without_start: int = 0
    untried: int = 0  # images that it should have attacked, for which there was no time


@dataclass
class Runner:
    """
    Attributes:
        on_progress: Told a label, the work done and the work left, in passes through the model.
        deadline: In monotonic seconds.
        spared: For each norm, the images that are proven robust.
        results: For each norm, once `run` has returned.
    """

    evaluation: Evaluation
    plan: Plan
    seed: int
    executor: Executor
    on_progress: Callable[[str, float, float], None]
    deadline: float = math.inf
    spared: dict[str, np.ndarray] = field(default_factory=dict)
    results: dict[str, list[StageResult]] = field(default_factory=dict)

    def run(self) -> None:
        norms = dict.fromkeys(stage.norm for stage, _ in self.plan.stages)
        self.results = {norm: [] for norm in norms}
        self._done, self._left = dict.fromkeys(norms, 0.0), dict.fromkeys(norms, 0.0)
        self._is_cancelled = self._is_out_of_time = False
        walks = [self._stages_in(norm) for norm in norms]
        # One attack leaves a CPU's cores idle between kernels, and another norm's can fill them.
        may_overlap = self._is_thread_safe and self.executor.slots == 1
        may_overlap &= math.prod(self.evaluation.images.shape) <= MOST_VALUES_SIDE_BY_SIDE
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

    @property
    def _is_thread_safe(self) -> bool:
        """A user's function or another library's attack may not be."""
        return self.evaluation.classifier.is_thread_safe and all(
            job.attacked.is_thread_safe and job.attack.is_thread_safe
            for _, jobs in self.plan.stages
            for job in jobs
        )

    def _skips_broken(self, stage: Stage) -> bool:
        return self.plan.suite.is_cascade and stage.is_within_radius

    def _stages_in(self, norm: str) -> Iterator[None]:
        """Depends on the record only through earlier stages, so a repeat takes the same path."""
        evaluation, results = self.evaluation, self.results[norm]
        robust = evaluation.is_correct.copy()
        margins = np.full(len(robust), -np.inf)
        stages = [(stage, jobs) for stage, jobs in self.plan.stages if stage.norm == norm]
        for place, (stage, jobs) in enumerate(stages):
            followed = [each for each in results if each.stage.name == stage.follows]
            if stage.follows and not any(each.broken.any() for each in followed):
                continue
            self._left[norm] = robust.sum() * sum(
                later.share * job.cost for later, own in stages[place:] for job in own
            )
            targets = (robust if self._skips_broken(stage) else evaluation.is_correct).copy()
            targets[stage.most_examples or len(targets) :] = False
            result = StageResult(stage, targets, np.zeros_like(targets), np.zeros_like(targets))
            for job in jobs:
                self._run_job(result, job, margins)
            if self.plan.suite.is_cascade:
                # Another form of the stage, as another suite has it, counts for it too.
                is_own = evaluation.smallest(norm).attacks == stage.name
                result.broken |= targets & is_own & evaluation.is_broken(norm, stage.radius)
            results.append(result)
            robust &= ~result.broken
            yield
        self._left[norm] = 0.0

    def _run_job(self, result: StageResult, job: Job, margins: np.ndarray) -> None:
        """Attacks the images with the smallest margins first, until the stage's patience ends."""
        stage = result.stage
        rows = np.flatnonzero(result.targets & ~result.broken)
        rows = rows[np.argsort(-margins[rows], kind="stable")]
        patience = len(rows)
        # A margin is inf where the logits were not numbers, and then ranks nothing.
        if stage.patience is not None and not np.isposinf(margins[rows]).all():
            patience = max(LEAST_PATIENCE, math.ceil(stage.patience * len(rows)))
        # Only now, so that the other images get all the patience that they would have had.
        if stage.norm in self.spared:
            rows = rows[~self.spared[stage.norm][rows]]
        begin, end = 0, min(patience, len(rows))
        while begin < end:
            self._attack(stage, job, rows[begin:end])
            attempts = self._attempts(job)
            window, begin = range(begin, end), end
            for place in window:
                if (attempt := attempts.get(rows[place])) is None:
                    # Unless time ran out, other work has broken it, so it has not resisted.
                    if not self._is_out_of_time:
                        end = min(end + 1, len(rows))
                    continue
                result.attacked[attempt.row], result.broken[attempt.row] = True, attempt.broke
                result.passes += attempt.passes
                result.without_start += attempt.without_start
                margins[attempt.row] = max(margins[attempt.row], attempt.margin)
                if attempt.broke:
                    end = min(max(place + 1 + patience, end), len(rows))
        result.untried = max(result.untried, len(self._missing(stage, job, rows[:end])))

    def _attempts(self, job: Job) -> dict[int, Attempt]:
        space = self.evaluation.space(job.attack.norm)
        return self.evaluation.record.attempts(space, job.attack.radius, job.key(self.seed))

    def _missing(self, stage: Stage, job: Job, rows: np.ndarray) -> np.ndarray:
        rows = rows[~np.isin(rows, list(self._attempts(job)))]
        if self._skips_broken(stage):
            return rows[~self.evaluation.is_broken(stage.norm, stage.radius)[rows]]
        return rows

    def _attack(self, stage: Stage, job: Job, rows: np.ndarray) -> None:
        """Runs the job on those of `rows` that still need it, and stores each batch's result."""
        slots, missing = self.executor.slots, self._missing(stage, job, rows)
        size = min(self.evaluation.images.chunk_size, math.ceil(len(rows) / slots))
        # Cut before anything is left out, so that after a kill the batches and seeds are the same.
        cuts = (rows[at : at + size] for at in range(0, len(rows), size))
        batches = [batch for cut in cuts if len(batch := cut[np.isin(cut, missing)])]
        for at in range(0, len(batches), slots):
            if self._is_out_of_time:
                break
            together = batches[at : at + slots]
            work = [functools.partial(self._run_batch, stage, job, batch) for batch in together]
            for batch, found in zip(together, self.executor.run(work), strict=True):
                self._store(stage, job, batch, found)

    def _run_batch(self, stage: Stage, job: Job, rows: np.ndarray) -> BatchResult:
        norm, cost = stage.norm, job.cost * len(rows)
        done, left = self._done[norm], self._left[norm]

        def on_progress(share: float) -> None:
            if self._is_cancelled:
                raise CancelledError
            if time.monotonic() > self.deadline:
                raise OutOfTime
            self._done[norm], self._left[norm] = done + share * cost, max(left - share * cost, 0)
            self.on_progress(
                f"{norm} {stage.name}", sum(self._done.values()), sum(self._left.values())
            )

        return job.run(self.evaluation, rows, self.seed, on_progress)

    def _store(self, stage: Stage, job: Job, rows: np.ndarray, found: BatchResult) -> None:
        evaluation = self.evaluation
        verified = Verified(found.rows, found.images, found.predicted)
        examples = evaluation.as_examples(stage.norm, stage.name, verified)
        allowed = evaluation.classifier.allowed(stage.radius)
        broken = {each.row for each in examples if each.distance <= allowed}
        columns = rows.tolist(), found.margins.tolist(), found.passes.tolist()
        attempts = [
            Attempt(
                row, stage.name, row in broken, margin, passes, 0 if at else found.without_start
            )
            for at, (row, margin, passes) in enumerate(zip(*columns, strict=True))
            if found.is_finished or (row in broken and stage.is_within_radius)
        ]
        evaluation.record.add(
            evaluation.space(stage.norm), examples, stage.radius, job.key(self.seed), attempts
        )
        # Machines learn of the deadline from the same results, and so stop together.
        self._is_out_of_time |= not found.is_finished


def _exhaust(walk: Iterator[None]) -> None:
    for _ in walk:
        pass
