"""The evaluator's entry point."""

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras.calling.classifier import COMPARED_IMAGES, Classifier, victim_of
from gbn_keras.calling.measuring import measuring
from gbn_keras.calling.wrapped import as_classifier, images_for
from gbn_keras.evaluation import diagnosis, identity
from gbn_keras.evaluation.campaign import Campaign
from gbn_keras.evaluation.case import Case
from gbn_keras.evaluation.clean_pass import CleanPass, WholeTest
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.journal import InTurn, Journal
from gbn_keras.evaluation.planning import VOTES, plan_for
from gbn_keras.evaluation.progress import progress_bar
from gbn_keras.evaluation.record import Record
from gbn_keras.evaluation.report import Report
from gbn_keras.evaluation.suites import SUITES
from gbn_keras.evaluation.summary import report_of
from gbn_keras.inputs import checked_labels
from gbn_keras.threat import ThreatModel

# Of a budget, the share that is kept for the report.
CLOSING_SHARE = 0.05


def evaluate(
    classifier: Any,
    x: Any,
    y: Any,
    threat: ThreatModel | None = None,
    suite: str = "standard",
    *,
    seed: int = 0,
    batch_size: int = 128,
    twin: Any = None,
    verbose: bool = False,
    journal: Journal | None = None,
    record: str | os.PathLike[str] | None = None,
    curves: bool = False,
    eight_bit: bool = False,
    surrogate: Any = None,
    minutes: float | None = None,
) -> Report:
    """Attacks the images in each norm of `threat`. One counts only if it survives every attack.

    Args:
        classifier: Anything that `gbn.wrap` takes or returns. One without gradients, such as a
            `gbn.BlackBox`, gets the black-box attacks.
        x: Channels-last images, float in [0, 1] or uint8.
        y: Class numbers, or one-hot.
        threat: The norms and radii. With `curves`, by default `ThreatModel.for_images`.
        suite: `"standard"` (the figure to publish), `"quick"`, `"pgd"`, `"paper"`, `"paper-full"`,
            `"standard-4"` or `"none"`.
        seed: The same seed and batch size give the same report on one kind of CPU.
        batch_size: The most images that the model gets at once. Lower it if memory runs out.
        twin: The Keras model that `classifier` was exported from. Attacks that `classifier` does
            not allow run on the twin, and `classifier` judges their examples.
        verbose: Whether to show progress and the time left on standard error.
        journal: Runs the pieces of work, and may share them among machines.
        record: A folder that keeps each image's results. A later call does only what it lacks.
        curves: Whether to search each image's smallest radius too, within or beyond the threat's.
        eight_bit: Whether only examples of whole levels count, which an image file can hold.
        surrogate: A model with useful gradients and the same classes. It need not agree.
        minutes: Attacking stops after so long, and the report says what was left untried.
    """
    began, classifier = time.monotonic(), as_classifier(classifier)
    images = Images.of(images_for(classifier, x))
    if threat is None and curves:
        threat = usual_threat(images.shape)
    twin, surrogate = (None if each is None else as_classifier(each) for each in (twin, surrogate))
    options = (seed, batch_size, twin, surrogate, curves, eight_bit, minutes, verbose)
    task = Task(classifier, images, y, threat, suite, *options)  # type: ignore[arg-type]
    if journal is not None and minutes is not None:
        raise InputError("A journal would keep work that `minutes` cut short. Use `record=`.")
    if not isinstance(record, str | os.PathLike | None):
        raise InputError(f"`record` must be the path of a folder; got {record!r}.")
    with contextlib.closing(Record(record)) as kept:
        report = task.carry_out(kept, journal or InTurn(), began)
        return dataclasses.replace(report, adversarial=dict(report.adversarial))


def usual_threat(image_shape: tuple[int, ...]) -> ThreatModel:
    return ThreatModel.for_images((*image_shape, 1, 1)[:3])


@dataclass(frozen=True)
class Task:
    """The arguments of `evaluate`, with the models as `as_classifier` gives them.

    Attributes:
        test: The test set that `images` are the first of, to be classified as a whole.
        is_just_trained: Whether the model was trained on such images, so that their scale is right.
    """

    classifier: Any
    images: Images
    labels: Any
    threat: ThreatModel
    suite: str
    seed: int = 0
    batch_size: int = 128
    twin: Any = None
    surrogate: Any = None
    curves: bool = False
    eight_bit: bool = False
    minutes: float | None = None
    verbose: bool = False
    test: WholeTest | None = None
    is_just_trained: bool = False

    def __post_init__(self) -> None:
        require_choice("suite", self.suite, SUITES)
        require_count("seed", self.seed, minimum=0)
        require_count("batch_size", self.batch_size)
        if not isinstance(self.threat, ThreatModel):
            raise InputError(f"`threat` must be a gbn.ThreatModel; got {self.threat!r}.")
        is_number = isinstance(self.minutes, Real) and not isinstance(self.minutes, bool)
        if self.minutes is not None and not (is_number and self.minutes > 0):
            raise InputError(f"`minutes` must be a positive number; got {self.minutes!r}.")

    def carry_out(
        self,
        record: Record,
        journal: Journal,
        began: float,
        on_start: Callable[[Case], None] = lambda case: None,
    ) -> Report:
        """The report's examples are read from `record`, which must stay open for that."""
        with measuring(self.classifier, self.twin, self.surrogate):
            judge, inside = self.victims()
            labels = checked_labels(self.labels, len(self.images), judge.num_classes)
            sample = self.images[:COMPARED_IMAGES]
            warnings = [] if inside is judge else diagnosis.twin_warnings(judge, inside, sample)
            instability = diagnosis.instability(judge, sample)
            identity.claim(record, judge, self.images, labels, instability == "random")
            is_adaptive = SUITES[self.suite].is_adaptive
            if is_adaptive and instability == "random":
                judge.votes = VOTES
            case = Case(judge, self.images, labels, record)
            on_start(case)
            test = self.test or WholeTest(self.images, labels)
            clean_pass = CleanPass(case, test, self.verbose)
            clean_pass.advance(time.monotonic() + test.seconds)
            symptoms = diagnosis.Symptoms()
            if self.suite != "none" or self.curves:
                symptoms = diagnosis.symptoms_of(
                    case, inside, instability, is_adaptive or self.curves
                )
            plan = plan_for(self.suite, self.threat, judge, inside, symptoms, self.curves)
            deadline = began + 60 * (self.minutes or math.inf) * (1 - CLOSING_SHARE)
            with progress_bar(self.verbose and bool(plan.stages)) as on_progress:
                campaign = Campaign(case, plan, self.seed, journal, on_progress, deadline)
                campaign.run()
            if self.minutes:
                clean_pass.advance(deadline)
            clean = clean_pass.result()
            if judge.surrogate is not None:
                warnings += diagnosis.surrogate_warnings(judge.surrogate, case)
            warnings += diagnosis.clean_warnings(clean, judge.num_classes, self.is_just_trained)
            warnings += diagnosis.instability_warnings(instability, is_adaptive)
            report = report_of(
                campaign, self.suite, self.threat, inside, [*warnings, *symptoms.warnings]
            )
            return dataclasses.replace(
                report,
                test=clean if self.test else None,
                notes=[*clean_pass.notes(), *report.notes],
            )

    def victims(self) -> tuple[Classifier, Classifier]:
        """The judge, and the model whose gates and gradients can be reached."""

        def victim(classifier: Any) -> Classifier:
            found = victim_of(classifier, self.images.shape, self.batch_size)
            found.confirm_copy(self.images[:COMPARED_IMAGES].reshape(-1, *self.images.shape))
            found.is_eight_bit = bool(self.eight_bit)
            return found

        judge = victim(self.classifier)
        inside = judge if self.twin is None else victim(self.twin)
        if self.surrogate is not None:
            judge.surrogate = inside.surrogate = helper = victim(self.surrogate)
            if not helper.is_differentiable:
                raise InputError(f"The surrogate gives no gradients: {helper.attacked.obstacle}.")
            if helper.num_classes != judge.num_classes:
                raise InputError(
                    f"The surrogate has {helper.num_classes} classes, and the model has "
                    f"{judge.num_classes}."
                )
        return judge, inside


def data_digest(images: np.ndarray, labels: np.ndarray) -> str:
    """Of float32 images and int32 labels."""
    return Images.of(images).digest(labels)
