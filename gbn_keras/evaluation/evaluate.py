"""The evaluator's entry point."""

import contextlib
import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras.calling.classifier import COMPARED_IMAGES, Classifier
from gbn_keras.calling.measuring import measuring
from gbn_keras.calling.wrapped import classifier_of, images_for, opened
from gbn_keras.evaluation import diagnosis, identity
from gbn_keras.evaluation.clean_pass import CleanPass, WholeTest
from gbn_keras.evaluation.executor import Executor, SerialExecutor
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.planning import VOTES, Planner
from gbn_keras.evaluation.progress import progress_bar
from gbn_keras.evaluation.proofs import Proofs
from gbn_keras.evaluation.record import Record
from gbn_keras.evaluation.report import CleanResult, Report
from gbn_keras.evaluation.runner import Runner
from gbn_keras.evaluation.state import Evaluation
from gbn_keras.evaluation.suites import SUITES
from gbn_keras.evaluation.summary import report_of
from gbn_keras.gradients import Exact, Gradient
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
        suite: `"standard"` (the figure to publish), `"quick"`, `"autoattack"`, `"pgd"`, `"paper"`,
            `"paper-full"` or `"none"`.
        seed: The same seed and batch size give the same report on one kind of CPU.
        batch_size: The most images that the model gets at once. Lower it if memory runs out.
        twin: The source model: the Keras model that `classifier` was exported from. The attacks
            that need gradients or gates run on it, and `classifier` verifies their examples.
        verbose: Whether to show progress and the time left on standard error.
        record: A folder that keeps each image's results. A later call does only what it lacks.
        curves: Whether to search each image's smallest radius too, within or beyond the threat's.
            Certified images, which are otherwise spared, are then attacked too.
        eight_bit: Whether only examples of whole levels count, which an image file can hold.
        surrogate: A model with useful gradients and the same classes. It need not agree.
        minutes: Attacking stops after so long, and the report says what was left untried.
    """
    began, model = time.monotonic(), opened(classifier)
    images = Images.of(images_for(model, x))
    if threat is None and curves:
        threat = usual_threat(images.shape)
    if not isinstance(threat, ThreatModel):
        raise InputError(f"`threat` must be a gbn.ThreatModel; got {threat!r}.")
    if not isinstance(record, str | os.PathLike | None):
        raise InputError(f"`record` must be the path of a folder; got {record!r}.")
    task = Task(
        model,
        images,
        y,
        threat,
        suite,
        seed,
        batch_size,
        source_model=None if twin is None else opened(twin),
        surrogate=None if surrogate is None else opened(surrogate),
        curves=curves,
        eight_bit=eight_bit,
        minutes=minutes,
        verbose=verbose,
    )
    with contextlib.closing(Record(record)) as kept:
        report = task.run(kept, SerialExecutor(), began)
        return dataclasses.replace(report, adversarial=dict(report.adversarial))


def usual_threat(image_shape: tuple[int, ...]) -> ThreatModel:
    return ThreatModel.for_images((*image_shape, 1, 1)[:3])


@dataclass(frozen=True)
class Task:
    """The arguments of `evaluate`, with the models opened.

    Attributes:
        test: The test set that `images` are the first of, to be classified as a whole.
        is_just_trained: Whether the model was trained on such images, so that their scale is right.
        on_useless_gradients: Told before any attack why the gradients will not help. It may raise.
    """

    model: Any
    images: Images
    labels: Any
    threat: ThreatModel
    suite: str
    seed: int = 0
    batch_size: int = 128
    source_model: Any = None
    surrogate: Any = None
    curves: bool = False
    eight_bit: bool = False
    minutes: float | None = None
    verbose: bool = False
    test: WholeTest | None = None
    is_just_trained: bool = False
    on_useless_gradients: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        require_choice("suite", self.suite, SUITES)
        require_count("seed", self.seed, minimum=0)
        require_count("batch_size", self.batch_size)
        is_number = isinstance(self.minutes, Real) and not isinstance(self.minutes, bool)
        if self.minutes is not None and not (is_number and self.minutes > 0):
            raise InputError(f"`minutes` must be a positive number; got {self.minutes!r}.")

    def run(
        self,
        record: Record,
        executor: Executor,
        began: float,
        on_start: Callable[[Evaluation], None] = lambda evaluation: None,
    ) -> Report:
        """The report's examples are read from `record`, which must stay open for that.

        Args:
            began: The monotonic time from which `minutes` count.
            on_start: Called once the record has accepted the model and the images.
        """
        with measuring(self.model, self.source_model, self.surrogate):
            evaluation, white_box, warnings = self._begin(record)
            on_start(evaluation)
            classifier = evaluation.classifier
            test = self.test or WholeTest(self.images, evaluation.labels)
            clean_pass = CleanPass(evaluation, test, self.verbose)
            clean_pass.advance(time.monotonic() + test.seconds)
            masking = diagnosis.Masking()
            if self.suite != "none" or self.curves:
                masking = diagnosis.masking_of(evaluation, white_box)
            try_gradient = functools.partial(diagnosis.gradient_failure, evaluation, white_box)
            planner = Planner(classifier, white_box, masking.has_flat_gradient, try_gradient)
            plan = planner.plan(self.suite, self.threat, self.curves)
            is_useless = self._has_useless_gradients(evaluation, planner, clean_pass.result())
            deadline = began + 60 * (self.minutes or math.inf) * (1 - CLOSING_SHARE)
            proofs = Proofs(evaluation, self.model, self.threat)
            spared = {} if self.curves else proofs.spared()
            with progress_bar(self.verbose and bool(plan.stages)) as on_progress:
                runner = Runner(
                    evaluation, plan, self.seed, executor, on_progress, deadline, spared
                )
                runner.run()
            if self.minutes:
                clean_pass.advance(deadline)
            clean = clean_pass.result()
            if classifier.surrogate is not None:
                warnings += diagnosis.surrogate_warnings(classifier.surrogate, evaluation)
            warnings += diagnosis.clean_warnings(
                clean, classifier.num_classes, self.is_just_trained
            )
            warnings += masking.warnings
            if masking.has_flat_gradient:
                _doubt_survivors(runner, planner, is_useless)
            report = report_of(runner, self.suite, self.threat, white_box, warnings)
            report = dataclasses.replace(
                report,
                test=clean if self.test else None,
                names_one_class=bool(diagnosis.one_class_warnings(clean)),
                has_useless_gradients=is_useless,
                notes=[*clean_pass.notes(), *report.notes],
            )
            return proofs.added_to(report, test.images)

    def _has_useless_gradients(
        self, evaluation: Evaluation, planner: Planner, clean: CleanResult
    ) -> bool:
        """A model that names one class has its own warning, which is more to the point."""
        if not planner.has_flat_gradient or diagnosis.one_class_warnings(clean):
            return False
        share = diagnosis.share_without_gradient(
            evaluation, planner.white_box, _own_gradients(planner), evaluation.is_correct
        )
        if share > 0.5 and self.on_useless_gradients:
            self.on_useless_gradients(f"they are zero or not numbers on {share:.0%} of the images")
        return share > 0.5

    def classifiers(self) -> tuple[Classifier, Classifier]:
        """The classifier under evaluation, and the one whose gates and gradients are used."""
        sample = self.images[:COMPARED_IMAGES].reshape(-1, *self.images.shape)

        def built(model: Any, surrogate: Classifier | None = None) -> Classifier:
            found = classifier_of(model, sample, self.batch_size)
            is_eight_bit = found.is_eight_bit or bool(self.eight_bit)
            return found.replace(is_eight_bit=is_eight_bit, surrogate=surrogate)

        surrogate = None if self.surrogate is None else built(self.surrogate)
        classifier = built(self.model, surrogate)
        if self.source_model is None:
            return classifier, classifier
        return classifier, built(self.source_model, surrogate)

    def _begin(self, record: Record) -> tuple[Evaluation, Classifier, list[str]]:
        """Also returns the classifier whose gates and gradients are used, and any warnings."""
        classifier, white_box = self.classifiers()
        labels = checked_labels(self.labels, len(self.images), classifier.num_classes)
        sample, warnings = self.images[:COMPARED_IMAGES], []
        if self.source_model is not None:
            warnings = diagnosis.source_model_warnings(classifier, white_box, sample)
        instability = diagnosis.instability(classifier, sample)
        identity.claim(record, classifier, self.images, labels, instability)
        if instability == "random":
            classifier = classifier.replace(votes=VOTES)
        if self.source_model is None:
            white_box = classifier
        warnings += diagnosis.instability_warnings(instability)
        return Evaluation(classifier, self.images, labels, record), white_box, warnings


def _own_gradients(planner: Planner) -> list[Gradient]:
    return [each for each in planner.gradients() if each.access != "transfer"]


def _doubt_survivors(runner: Runner, planner: Planner, is_useless: bool) -> None:
    """An image on which the attacks had no direction to follow was not truly attacked."""
    plan, evaluation = runner.plan, runner.evaluation
    names = {Exact.name, *plan.gradient_names}
    used = [each for each in _own_gradients(planner) if each.name in names]
    radii = {stage.norm: stage.radius for stage, _ in plan.stages}
    is_broken = np.all([evaluation.is_broken(*each) for each in radii.items()], axis=0)
    survives = evaluation.is_correct & ~is_broken
    share = diagnosis.share_without_gradient(evaluation, planner.white_box, used, survives)
    plan.has_skipped_attacks |= is_useless or share > diagnosis.NOTABLE_SHARE
    if share > diagnosis.NOTABLE_SHARE:
        plan.warnings.append(
            f"The attacks had no gradient to follow on {share:.0%} of the images that count as "
            "robust, so the figures are too high. Use the standard suite, and give the model "
            "without any last step that rounds, averages or picks among its probabilities."
        )
