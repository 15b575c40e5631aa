"""A linear classifier whose exact robustness is known, worked out in NumPy and SciPy alone."""

import keras
import numpy as np
from scipy import optimize

RADII = {"l1": 3.0, "l2": 0.8, "linf": 0.1}


def largest_gain(weights: np.ndarray, image: np.ndarray, norm: str, radius: float) -> float:
    """max <weights, z - image> over the ball and [0, 1]."""
    size = np.abs(weights).astype("float64")
    room = np.where(weights > 0, 1 - image, image).astype("float64")
    if norm == "linf":
        return float(size @ np.minimum(room, radius))
    if norm == "l1":
        order = np.argsort(-size)
        left = radius - (room[order].cumsum() - room[order])
        return float(size[order] @ np.clip(left, 0, room[order]))
    if np.linalg.norm(np.minimum(1e12 * size, room)) <= radius:
        return float(size @ room)
    stretch = optimize.brentq(
        lambda t: np.linalg.norm(np.minimum(t * size, room)) - radius, 0, 1e12
    )
    return float(size @ np.minimum(stretch * size, room))


def linear_classifier(kernel: np.ndarray, bias: np.ndarray, shape: tuple[int, ...]) -> keras.Model:
    model = keras.Sequential(
        [keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(len(bias))]
    )
    model.set_weights([kernel, bias])
    return model


def linear_problem(
    norm: str, count: int, shape: tuple[int, ...] = (8, 6, 1)
) -> tuple[keras.Model, tuple[np.ndarray, np.ndarray], float]:
    """A two-class model, images of both classes, and the distance of each from the boundary.

    A third of the pixels are at 0 or 1, so the box matters.
    """
    random, radius = np.random.default_rng(0), RADII[norm]
    weights = random.normal(size=np.prod(shape)).astype("float32")
    labels = np.arange(count, dtype="int32") % 2
    images = []
    for label in labels:
        start = random.uniform(-0.25, 1.25, len(weights))
        toward_mistake = -weights if label else weights

        def image_at(shift: float, start: np.ndarray = start) -> np.ndarray:
            return np.clip(start + shift * weights, 0, 1)

        def lead_under_attack(shift: float, toward: np.ndarray = toward_mistake) -> float:
            image = image_at(shift)
            return toward @ (image - 0.5) + largest_gain(toward, image, norm, radius)

        images.append(image_at(optimize.brentq(lead_under_attack, -0.4, 0.4)))
    kernel = np.stack([np.zeros_like(weights), weights], axis=1)
    model = linear_classifier(kernel, -0.5 * kernel.sum(0), shape)
    return model, (np.reshape(images, (count, *shape)).astype("float32"), labels), radius
