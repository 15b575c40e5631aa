"""Defences that only hide gradients, and an attack that is written to go through each."""

from collections.abc import Callable

import numpy as np

import gbn_keras as gbn

# isort: split
import keras
import tensorflow as tf
from keras import ops
from scipy import ndimage

from gbn_keras.backend import Tensor
from tests.reference_models import briefly_trained, small_cnn

Defence = Callable[[Tensor], Tensor]
Data = tuple[np.ndarray, np.ndarray]

THREAT = gbn.ThreatModel(l1=10, l2=2, linf=0.15)


def jpeg(images: Tensor) -> Tensor:
    return tf.map_fn(
        lambda image: tf.image.adjust_jpeg_quality(image, 30), tf.stop_gradient(images)
    )


def median(images: np.ndarray) -> np.ndarray:
    return ndimage.median_filter(images, (1, 2, 2, 1))


def in_numpy(images: Tensor) -> Tensor:
    return tf.ensure_shape(tf.numpy_function(median, [images], "float32"), images.shape)


DEFENCES: dict[str, Defence] = {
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
    return briefly_trained(small_cnn((28, 28, 1)), THREAT, "vanilla", 4000)


def left_by_straight_through_pgd(
    network: keras.Model, defence: Defence, data: Data, threat: gbn.ThreatModel
) -> list[int]:
    """The images left in each norm after 100 steps from the image, and 100 from noise."""

    def straight_through(x: Tensor) -> Tensor:
        return network(x + ops.stop_gradient(defence(x) - x))

    def is_right(images: np.ndarray) -> np.ndarray:
        return np.argmax(network(defence(tf.constant(images))), 1) == data[1]

    left = []
    for norm, radius in threat.radii.items():
        is_robust = is_right(data[0])
        for from_noise in (False, True):
            pgd = gbn.attacks.PGD(norm, radius, steps=100, random_start=from_noise, early_stop=True)
            is_robust &= is_right(pgd(straight_through, *data))
        left.append(int(is_robust.sum()))
    return left


def left_by_suite(
    suite: str, network: keras.Model, defence: Defence, data: Data, threat: gbn.ThreatModel
) -> list[int]:
    """The images left in each norm by a suite that is told nothing of the defence."""
    report = gbn.evaluate(lambda x: network(defence(x)), data[0], data[1], threat, suite)
    return [int(each.sum()) for each in report.survives.values()]
