"""A classifier with checked images, and the ways in which the analyses attack it."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.attacks import APGD, Attack, SoftGates, losses
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.check import is_adversarial, pulled_inside
from gbn_keras.attacks.gradient import GradientAttack
from gbn_keras.attacks.losses import SAFE_LEAD
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier, victim_of
from gbn_keras.calling.wrapped import images_for
from gbn_keras.inputs import as_floats, checked_labels
from gbn_keras.threat import ThreatModel

NEVER = np.iinfo("int32").max


class Course(NamedTuple):
    """One run of an attack."""

    broken_at: np.ndarray  # the steps before each image's first mistake, or NEVER
    last: np.ndarray  # the point that the run ended on

    @property
    def accuracy(self) -> float:
        return float((self.broken_at == NEVER).mean())


def checked_victim(classifier: keras.Model, images: Any) -> tuple[Classifier, np.ndarray]:
    """The victim, and the images flattened."""
    images = as_floats(images_for(classifier, images))
    return victim_of(classifier, images.shape[1:]), images.reshape(len(images), -1)


def require_gates(victim: Classifier) -> None:
    if victim.num_domains < 2:
        raise InputError("This analysis is about gates, and the classifier has none.")


class Probe:
    def __init__(self, classifier: keras.Model, images: Any, labels: Any) -> None:
        self.victim, self.images = checked_victim(classifier, images)
        self.labels = checked_labels(labels, len(self.images), self.victim.num_classes)
        self.is_correct = self.victim.decisions(self.images) == self.labels

    def as_images(self, points: np.ndarray) -> np.ndarray:
        return points.reshape(-1, *self.victim.image_shape)

    def short_attacks(self, norm: str, radius: float, steps: int, seed: int) -> list[Attack]:
        """APGD, and on a gated model APGD through softened gates as well."""
        kinds = [APGD, SoftGates] if self.victim.num_domains > 1 else [APGD]
        return [kind(norm, radius, steps=steps, seed=seed) for kind in kinds]

    def survivors(self, attacks: Iterable[Attack], standing: np.ndarray) -> np.ndarray:
        """Which of the `standing` images no attack breaks."""
        standing = standing.copy()
        for attack in attacks:
            if standing.any():
                images, labels = self.images[standing], self.labels[standing]
                found = attack.run(self.victim, images, labels, lambda share: None).images
                standing[standing] = ~is_adversarial(
                    self.victim, attack.norm, attack.radius, images, labels, found
                )
        return standing

    def accuracies(self, threat: ThreatModel, steps: int, seed: int) -> dict[str, float]:
        """When "clean", and under the short attacks in each norm."""
        standing = {"clean": self.is_correct} | {
            norm: self.survivors(self.short_attacks(norm, radius, steps, seed), self.is_correct)
            for norm, radius in threat.radii.items()
        }
        return {name: float(each.mean()) for name, each in standing.items()}

    def follow(self, attack: GradientAttack, aim: int | np.ndarray = 0) -> Course:
        """One whole run on every image, with `aim` as its branch."""
        traced = dataclasses.replace(attack, radius=0.0, seed=0)
        run = self.victim.compiled((traced, "follow"), _follower(traced, self.victim))
        zeros = np.zeros_like(self.labels)
        problem = Problem(
            self.images,
            self.labels,
            np.full((len(zeros), 1), attack.radius, "float32"),
            (zeros + aim).astype("int32"),
            zeros,
            self.victim.predict_logits(self.images).std(1, keepdims=True) + np.float32(1e-30),
        )
        parts = [
            run(
                Problem(*(values[at : at + self.victim.batch_size] for values in problem)),
                np.int32((attack.seed + at) % 2**31),
            )
            for at in range(0, len(zeros), self.victim.batch_size)
        ]
        steps, first_wrong, last = (
            np.concatenate(list(map(ops.convert_to_numpy, column)))
            for column in zip(*parts, strict=True)
        )
        ball = (attack.norm, attack.radius, self.images)
        is_real = is_adversarial(self.victim, *ball, self.labels, pulled_inside(*ball, first_wrong))
        broken_at = np.where(self.is_correct, np.where(is_real, steps, NEVER), 0)
        return Course(broken_at, pulled_inside(*ball, last))


def _follower(attack: GradientAttack, victim: Classifier) -> Any:
    def run(problem: Problem, seed: Tensor) -> tuple[Tensor, ...]:
        def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            index, state, broken_at, first_wrong, _ = loop
            state, trial = attack.step(
                victim, problem, state, index, backend.fold_seed(seed, index)
            )
            lead = SAFE_LEAD * ops.max(ops.abs(trial.logits), axis=-1)
            is_wrong = losses.margin(trial.logits, problem.labels) > lead
            is_first = ops.logical_and(is_wrong, ops.equal(broken_at, NEVER))
            return (
                index + 1,
                state,
                ops.where(is_first, index, broken_at),
                ops.where(is_first[:, None], trial.point, first_wrong),
                trial.point,
            )

        state = attack.start(victim, problem, backend.fold_seed(seed, -1))
        start = (0, state, problem.labels * 0 + NEVER, problem.images, problem.images)
        return backend.while_loop(lambda loop: loop[0] < attack.iterations, step, start)[2:]

    return run
