"""Times a model's work on this machine, so that a run's length can be foretold."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from gbn_keras import ThreatModel, backend
from gbn_keras.attacks import losses
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import victim_of
from gbn_keras.evaluation.diagnosis import Symptoms
from gbn_keras.evaluation.planning import plan_for
from gbn_keras.fitting.steps import VALIDATION_STEPS
from training.data import Split
from training.recipes import Recipe
from training.runs import checkpoints
from training.runs.replicas import ReplicatedSteps

TIMED_CALLS, TIMED_SECONDS = 4, 3.0
# These factors are fitted to whole runs of LeNet and ResNet-18 on a CPU.
GRADIENTS_PER_PASS = 0.45
# Costs that no image count changes, in traces of one gradient, and in seconds.
TRACES_PER_STAGE, SECONDS_PER_STAGE = 1.5, 1.0
TRACES_TO_EXPORT, TRACES_TO_VALIDATE = 8.0, 6.0
# However few the images, each stage meets about this many beyond its share.
FEWEST_MET = 4.4
SAVED_BYTES_PER_SECOND = 2e8


@dataclass(frozen=True)
class AttackPace:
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
        # An image that falls costs its first few steps.
        return sum(cost * (survival[norm] + 0.05) for norm, cost in self.by_norm.items())


@dataclass(frozen=True)
class TrainingPace:
    """All in seconds: the first three for one image."""

    first_read: float
    learn: float
    validate: float
    checkpoint: float
    setup: float


def attack_pace(classifier: keras.Model, recipe: Recipe, split: Split) -> AttackPace:
    victim = victim_of(classifier, split.image_shape)

    def gradient(points: Tensor, labels: Tensor) -> Tensor:
        def loss(at: Tensor) -> tuple[Tensor, tuple[()]]:
            return losses.log_odds(victim.logits(at), labels), ()

        return backend.input_gradient(loss, points)[0][0, 0]

    batch = split.take(slice(recipe.batch_size))
    points = batch.images(slice(None)).reshape(len(batch), -1)
    compiled = backend.compile_function(gradient, classifier.variables)
    trace, seconds = _timed(lambda: compiled(points, batch.labels).numpy(), TIMED_CALLS)
    threat = ThreatModel(**recipe.radii)
    plan = plan_for(recipe.suite, threat, victim, victim, Symptoms())
    per_pass = GRADIENTS_PER_PASS * seconds / len(batch)
    by_norm = dict.fromkeys(recipe.radii, 0.0)
    floor = 0.0
    for stage in (stage for stage, _ in plan.stages if not stage.follows):
        cost = per_pass * sum(attack.cost(victim) for attack in stage.attacks)
        share = stage.patience or 1
        by_norm[stage.norm] += share * cost
        floor += FEWEST_MET * (1 - share) * cost
    # Attacks that share a guide share its trace.
    traces = {
        getattr(attack, "guide", attack) for stage, _ in plan.stages for attack in stage.attacks
    }
    setup = floor + (len(traces) + 3) * (TRACES_PER_STAGE * trace + SECONDS_PER_STAGE)
    return AttackPace(seconds / len(batch), trace, setup, by_norm)


def training_pace(
    steps: ReplicatedSteps, recipe: Recipe, train: Split, attacks: AttackPace
) -> TrainingPace:
    """Makes a few real steps, and undoes them."""
    batch = train.take(slice(-recipe.batch_size, None))
    began = time.monotonic()
    images = batch.images(slice(None))
    first_read = (time.monotonic() - began) / len(batch)
    before = checkpoints.snapshot(steps.model)
    _, seconds = _timed(
        lambda: steps.learn(images, batch.labels, np.zeros(2, "float32"))[0]["loss"].numpy(),
        # Machines step together, so each must make the same number of calls.
        TIMED_CALLS if steps.cluster.size == 1 else 1,
    )
    checkpoints.assign(steps.model, before)
    return TrainingPace(
        first_read=first_read,
        learn=seconds / len(batch),
        validate=attacks.gradient * len(recipe.training_radii) * (VALIDATION_STEPS + 1.5),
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
