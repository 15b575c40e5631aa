"""Defences that only hide gradients, in front of an undefended digit CNN.

Each is attacked by the suites, and by PGD with a gradient that is written by hand to go through it.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import numpy as np

import gbn_keras as gbn

# isort: split
import keras
import tensorflow as tf
from keras import ops

from benchmarks import models
from gbn_keras.backend import Tensor

THREAT = gbn.ThreatModel(l1=10, l2=2, linf=0.15)


def jpeg(images: Tensor) -> Tensor:
    return tf.map_fn(
        lambda image: tf.image.adjust_jpeg_quality(image, 30), tf.stop_gradient(images)
    )


def median(images: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    return ndimage.median_filter(images, (1, 2, 2, 1))


def in_numpy(images: Tensor) -> Tensor:
    return tf.ensure_shape(tf.numpy_function(median, [images], "float32"), images.shape)


FRONTS: dict[str, Callable[[Tensor], Tensor]] = {
    "threshold": lambda x: ops.cast(x > 0.5, "float32"),
    "8 levels": lambda x: ops.round(7 * x) / 7,
    "stop_gradient": ops.stop_gradient,
    "steep sigmoid": lambda x: ops.sigmoid(1000 * (x - 0.5)),
    "integers": lambda x: ops.cast(ops.cast(x * 3.999, "uint8"), "float32") / 3,
    "ripple": lambda x: x + 0.002 * ops.sin(5000 * x),
    "JPEG": jpeg,
    "median in NumPy": in_numpy,
}


def undefended() -> keras.Model:
    keras.utils.set_random_seed(0)
    return models.briefly_trained(models.small_cnn((28, 28, 1)), THREAT, "vanilla", 4000)


def by_hand(
    network: keras.Model, front: Any, data: tuple[np.ndarray, np.ndarray], threat: gbn.ThreatModel
) -> list[int]:
    """What is left after 100 steps of straight-through PGD, from the image and from noise."""

    def through(x: Tensor) -> Tensor:
        return network(x + ops.stop_gradient(front(x) - x))

    def right(images: np.ndarray) -> np.ndarray:
        return np.argmax(network(front(tf.constant(images))), 1) == data[1]

    left = []
    for norm, radius in threat.radii.items():
        attacks = [
            gbn.attacks.PGD(norm, radius, steps=100, random_start=each, early_stop=True)
            for each in (False, True)
        ]
        left.append(
            int(np.all([right(data[0]), *(right(a(through, *data)) for a in attacks)], 0).sum())
        )
    return left


def left_by(suite: str, classifier: Any, data: Any, threat: gbn.ThreatModel) -> list[int]:
    report = gbn.evaluate(classifier, data[0], data[1], threat, suite)
    return [int(each.sum()) for each in report.survives.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", default=["quick", "standard"])
    arguments = parser.parse_args()
    network, data, rows = undefended(), models.test_images("mnist-sample", 30), {}
    for name, front in FRONTS.items():

        def defended(x: Tensor, front: Any = front) -> Tensor:
            return network(front(x))

        rows[name] = {suite: left_by(suite, defended, data, THREAT) for suite in arguments.suites}
        rows[name]["straight-through PGD"] = by_hand(network, front, data, THREAT)
    print(json.dumps({"radii": THREAT.radii, "examples": 30, "left": rows}))


if __name__ == "__main__":
    main()
