"""The one verification of what an attack returns. Nothing else decides a result."""

from typing import Any

import numpy as np

from gbn_keras.calling.classifier import Classifier
from gbn_keras.threat import NORMS


def distances(norm: str, found: np.ndarray, images: np.ndarray) -> np.ndarray:
    change = (found.astype("float64") - images).reshape(len(images), -1)
    return np.linalg.norm(change, NORMS[norm].order, axis=1)


def is_adversarial(
    classifier: Classifier,
    norm: str,
    radius: Any,
    images: np.ndarray,
    labels: np.ndarray,
    found: np.ndarray,
) -> np.ndarray:
    return verdicts(classifier, norm, radius, images, labels, found)[0]


def verdicts(
    classifier: Classifier,
    norm: str,
    radius: Any,
    images: np.ndarray,
    labels: np.ndarray,
    found: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Which of `found` are finite, in the box, in the ball and misclassified; and their classes."""
    in_box = ((found >= 0) & (found <= 1)).all(axis=1)
    is_valid = in_box & (distances(norm, found, images) <= classifier.allowed(radius))
    classes = classifier.decisions(np.where(is_valid[:, None], found, images))
    return is_valid & (classes != labels), classes


def pulled_inside(norm: str, radius: Any, images: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Moves points that float32 rounding left just outside the ball to just inside it."""
    found = found.copy()
    lengths = distances(norm, found, images)
    outside = lengths > radius
    centers, radius = images[outside], np.broadcast_to(radius, outside.shape)[outside, None]
    change = found[outside].astype("float64") - centers
    if norm == "linf":
        change = change.clip(-radius, radius)
    else:
        change *= (1 - 1e-9) * radius / lengths[outside, None]
    rounded = (centers + change).astype("float32")
    went_outward = np.abs(rounded.astype("float64") - centers) > np.abs(change)
    found[outside] = np.where(went_outward, np.nextafter(rounded, centers), rounded)
    return found
