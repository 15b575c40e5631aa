"""A classifier with checked images, and the ways in which the analyses attack it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.attacks import APGD, Attack, SoftGates
from gbn_keras.attacks.ascent import AscentAttack, ascend
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.check import is_adversarial, pulled_inside
from gbn_keras.attacks.losses import UNTARGETED
from gbn_keras.attacks.objectives import Objective
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.calling.wrapped import classifier_of, images_for
from gbn_keras.gradients import Gradient, GradientResult
from gbn_keras.inputs import as_floats, checked_labels
from gbn_keras.threat import ThreatModel


def classifier_and_images(model: keras.Model, images: Any) -> tuple[Classifier, np.ndarray]:
    """The images are checked and flattened."""
    images = as_floats(images_for(model, images))
    return classifier_of(model, images), images.reshape(len(images), -1)


def require_gates(classifier: Classifier) -> None:
    if classifier.num_domains < 2:
        raise InputError("This analysis is about gates, and the classifier has none.")


class Probe:
    def __init__(self, model: keras.Model, images: Any, labels: Any) -> None:
        self.classifier, self.images = classifier_and_images(model, images)
        self.labels = checked_labels(labels, len(self.images), self.classifier.num_classes)
        self.is_correct = self.classifier.decisions(self.images) == self.labels

    def as_images(self, points: np.ndarray) -> np.ndarray:
        return points.reshape(-1, *self.classifier.image_shape)

    def short_attacks(self, norm: str, radius: float, steps: int, seed: int) -> list[Attack]:
        """APGD, and on a gated model APGD through softened gates as well."""
        kinds = [APGD, SoftGates] if self.classifier.num_domains > 1 else [APGD]
        return [kind(norm, radius, steps=steps, seed=seed) for kind in kinds]

    def survivors(self, attacks: Iterable[Attack], robust: np.ndarray) -> np.ndarray:
        """Which of the `robust` images no attack breaks."""
        robust = robust.copy()
        for attack in attacks:
            if robust.any():
                images, labels = self.images[robust], self.labels[robust]
                found = attack.run(self.classifier, images, labels).images
                robust[robust] = ~is_adversarial(
                    self.classifier, attack.norm, attack.radius, images, labels, found
                )
        return robust

    def accuracies(self, threat: ThreatModel, steps: int, seed: int) -> dict[str, float]:
        """When "clean", and under the short attacks in each norm."""
        robust = {"clean": self.is_correct} | {
            norm: self.survivors(self.short_attacks(norm, radius, steps, seed), self.is_correct)
            for norm, radius in threat.radii.items()
        }
        return {name: float(each.mean()) for name, each in robust.items()}

    def ascended(self, attack: AscentAttack, variants: int | np.ndarray = 0) -> np.ndarray:
        """Where a whole run ends, as in training, whether or not the model is wrong there."""
        traced, classifier = dataclasses.replace(attack, radius=0.0, seed=0), self.classifier

        def value_and_grad(
            gradient: Gradient, objective: Objective, points: Tensor
        ) -> GradientResult:
            return gradient.in_graph(classifier, objective.loss, points, objective.data)

        def run(
            images: Tensor, labels: Tensor, radius: Tensor, variant: Tensor, seeds: Tensor
        ) -> Tensor:
            zeros, ones = 0 * labels, ops.ones_like(radius)
            problem = Problem(images, labels, radius, zeros + UNTARGETED, variant, zeros, ones)
            return ascend(traced, value_and_grad, problem, backend.fold_seed(seeds[0], 0))

        count = len(self.labels)
        found = classifier.in_batches(
            (traced, "ascend"),
            run,
            self.images,
            self.labels,
            np.full((count, 1), attack.radius, "float32"),
            np.broadcast_to(variants, count).astype("int32"),
            np.random.default_rng(attack.seed).integers(2**31, size=count, dtype="int32"),
        )
        return self.as_images(pulled_inside(attack.norm, attack.radius, self.images, found))
