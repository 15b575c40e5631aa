"""Times a model's work on this machine, so that a run's length can be foretold."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from gbn_keras import ThreatModel
from gbn_keras.attacks.gradient import gradient_at
from gbn_keras.calling.wrapped import classifier_of
from gbn_keras.evaluation.planning import Planner
from gbn_keras.fitting.steps import VALIDATION_STEPS
from gbn_keras.gradients import Exact
from training.data import Split
from training.recipes import Recipe
from training.runs import checkpoints
from training.runs.compiled_steps import CompiledSteps

TIMED_CALLS, TIMED_SECONDS = 4, 3.0
# These factors are fitted to whole runs of LeNet and ResNet-18 on a CPU.
GRADIENTS_PER_PASS = 0.45
# Costs that no image count changes, in traces of one gradient, and in seconds.
OTHER_TRACES, SECONDS_PER_NORM = 6, 3.0
TRACES_TO_EXPORT, TRACES_TO_VALIDATE = 8.0, 6.0
# However few the images, each stage attacks about this many beyond its share.
FEWEST_ATTACKED = 4.4
SAVED_BYTES_PER_SECOND = 2e8


@dataclass(frozen=True)
class AttackTiming:
    """All in seconds.

    Attributes:
        gradient: Of one image.
        trace: To compile a gradient.
        setup: What the evaluation takes for any number of images, compiling included.
        by_norm: For all attacks on an image that survives them.
    """

    gradient: float
    trace: float
    setup: float
    by_norm: dict[str, float]

    def fixed(self, test_images: int) -> float:
        """Whatever is attacked. All test images get a clean pass, at about a gradient's cost."""
        return self.setup + test_images * self.gradient

    def per_image(self, survival: dict[str, float]) -> float:
        # An image that is broken costs its first few steps.
        return sum(cost * (survival[norm] + 0.05) for norm, cost in self.by_norm.items())


@dataclass(frozen=True)
class TrainingTiming:
    """All in seconds: the first three for one image."""

    first_read: float
    learn: float
    validate: float
    checkpoint: float
    setup: float


def time_attacks(model: keras.Model, recipe: Recipe, split: Split) -> AttackTiming:
    batch = split.take(slice(recipe.batch_size))
    images = batch.images(slice(None))
    classifier = classifier_of(model, images, recipe.batch_size)
    points = images.reshape(len(batch), -1)
    trace, seconds = _timed(
        lambda: gradient_at(classifier, Exact(), points, batch.labels), TIMED_CALLS
    )
    plan = Planner(classifier, classifier).plan(recipe.suite, ThreatModel(**recipe.radii))
    per_pass = GRADIENTS_PER_PASS * seconds / len(batch)
    by_norm, floor = dict.fromkeys(recipe.radii, 0.0), 0.0
    for stage, jobs in plan.stages:
        if not stage.follows:
            cost, share = per_pass * sum(job.cost for job in jobs), stage.patience or 1
            by_norm[stage.norm] += share * cost
            floor += FEWEST_ATTACKED * (1 - share) * cost
    # Attacks through one kind of gradient share its trace.
    kinds = {gradient.name for stage, _ in plan.stages for gradient in stage.gradients}
    setup = floor + (len(kinds) + OTHER_TRACES) * trace + SECONDS_PER_NORM * len(by_norm)
    return AttackTiming(seconds / len(batch), trace, setup, by_norm)


def time_training(
    steps: CompiledSteps, recipe: Recipe, train: Split, attacks: AttackTiming
) -> TrainingTiming:
    """Makes a few real steps, and undoes them."""
    batch = train.take(slice(-recipe.batch_size, None))
    began = time.monotonic()
    images = batch.images(slice(None))
    first_read = (time.monotonic() - began) / len(batch)
    before = checkpoints.snapshot(steps.model)
    _, seconds = _timed(
        lambda: np.asarray(steps.learn(images, batch.labels, np.zeros(2, "float32"))[0]["loss"]),
        # Machines step together, so each must make the same number of calls.
        TIMED_CALLS if steps.cluster.size == 1 else 1,
    )
    checkpoints.assign(steps.model, before)
    passes = len(recipe.training_radii) * (VALIDATION_STEPS + 1.5)
    return TrainingTiming(
        first_read=first_read,
        learn=seconds / len(batch),
        validate=attacks.gradient * (1 if steps.model.method.certifies else passes),
        checkpoint=sum(array.nbytes for array in before.values()) / SAVED_BYTES_PER_SECOND,
        setup=(TRACES_TO_EXPORT + TRACES_TO_VALIDATE) * attacks.trace,
    )


def _timed(work: Callable[[], Any], most_calls: int) -> tuple[float, float]:
    """The seconds that the first call spent on compiling, and those of a later call."""
    times: list[float] = []
    while len(times) <= most_calls and sum(times[1:]) < TIMED_SECONDS:
        began = time.monotonic()
        work()
        times.append(time.monotonic() - began)
    seconds = float(np.median(times[1:]))
    return max(times[0] - seconds, 0.0), seconds
