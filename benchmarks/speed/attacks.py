"""PGD against CleverHans, foolbox and ART; the standard suite against `pyautoattack`."""

from typing import Any

import foolbox
import keras
import numpy as np
import tensorflow as tf
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.classification import TensorFlowV2Classifier
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

import gbn_keras as gbn
from benchmarks.speed.timing import Work, time_in_turn
from tests.reference_autoattack import robust_to_autoattack, torch_port

STEPS = 50


def pgd_row(
    name: str,
    model: keras.Model,
    images: np.ndarray,
    labels: np.ndarray,
    radius: float,
    rounds: int,
) -> dict[str, Any]:
    """In linf, where all take the same steps. None stops early, and all get a traced model."""
    size, traced = radius / 10, tf.function(model)
    x, y = tf.constant(images), tf.constant(labels, "int64")
    estimator = TensorFlowV2Classifier(
        traced,
        10,
        images.shape[1:],
        keras.losses.SparseCategoricalCrossentropy(True),
        clip_values=(0, 1),
    )
    art = ProjectedGradientDescent(
        estimator, np.inf, radius, size, max_iter=STEPS, batch_size=len(images), verbose=False
    )
    fool = foolbox.attacks.LinfPGD(abs_stepsize=size, steps=STEPS, random_start=False)
    references: dict[str, Work] = {
        "CleverHans": lambda: projected_gradient_descent(
            traced,
            x,
            radius,
            size,
            STEPS,
            np.inf,
            clip_min=0.0,
            clip_max=1.0,
            y=y,
            sanity_checks=False,
        ).numpy(),
        "foolbox": lambda: fool.run(
            foolbox.TensorFlowModel(traced, (0, 1)), x, y, epsilon=radius
        ).numpy(),
        "ART": lambda: art.generate(images, labels),
    }
    ours = gbn.attacks.PGD("linf", radius, steps=STEPS, step_size=size, random_start=False)
    classifier = gbn.wrap(model)  # It keeps its traces from call to call.
    work = f"{STEPS}-step PGD, {name}, {len(images)} images"
    return time_in_turn(work, {"PGD": lambda: ours(classifier, images, labels)}, references, rounds)


def standard_row(
    name: str,
    model: keras.Model,
    images: np.ndarray,
    labels: np.ndarray,
    threat: gbn.ThreatModel,
    device: str,
    rounds: int,
) -> dict[str, Any]:
    """Both sides give each norm's accuracy and the union, and skip what a norm has broken."""
    port, unions = torch_port(model).to(device), {}
    classifier = gbn.wrap(model)

    def ours() -> None:
        unions["ours"] = gbn.evaluate(classifier, images, labels, threat).union

    def reference() -> None:
        robust = [
            robust_to_autoattack(port, images, labels, *ball, device=device)
            for ball in threat.radii.items()
        ]
        unions["reference"] = float(np.all(robust, axis=0).mean())

    work = f"standard, {name}, {len(images)} images"
    row = time_in_turn(
        work, {"standard": ours}, {"pyautoattack": reference}, rounds, warm_references=False
    )
    return row | {"union": unions}
