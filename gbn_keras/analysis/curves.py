"""Accuracy as an attack gets more steps or more room."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from gbn_keras.analysis.guard import guarded
from gbn_keras.analysis.probe import Probe
from gbn_keras.attacks import PGD
from gbn_keras.attacks.check import is_adversarial
from gbn_keras.threat import ThreatModel


class _StepwisePGD(PGD):
    is_stepwise = True


def _steps_to_break(probe: Probe, attack: _StepwisePGD) -> np.ndarray:
    """The steps of one run before each image's first mistake; infinite if it makes none."""
    found = attack.run(probe.classifier, probe.images, probe.labels)
    is_broken = is_adversarial(
        probe.classifier, attack.norm, attack.radius, probe.images, probe.labels, found.images
    )
    assert found.passes is not None
    steps = np.maximum(np.ceil(found.passes / attack.gradient.passes) - 1, 0)
    return np.where(probe.is_correct, np.where(is_broken, steps, np.inf), 0)


@guarded
def accuracy_by_steps(
    classifier: keras.Model, x: Any, y: Any, threat: ThreatModel, *, steps: int = 200, seed: int = 0
) -> dict[str, np.ndarray]:
    """For each norm, the accuracy after 0 to `steps` steps of PGD (Table 11).

    PGD starts at the image, and each step is a tenth of the radius.
    """
    probe, curves = Probe(classifier, x, y), {}
    for norm, radius in threat.radii.items():
        attack = _StepwisePGD(
            norm,
            radius,
            steps=steps,
            step_size=radius / 10,
            random_start=False,
            early_stop=True,
            seed=seed,
        )
        curves[norm] = (_steps_to_break(probe, attack) > np.arange(steps + 1)[:, None]).mean(1)
    return curves


@guarded
def accuracy_by_radius(
    classifier: keras.Model,
    x: Any,
    y: Any,
    norm: str,
    radii: Iterable[float],
    *,
    steps: int = 30,
    seed: int = 0,
) -> dict[float, float]:
    """The accuracy at each radius, under APGD and, if there are gates, APGD through soft ones.

    An image that breaks at one radius counts as broken at all larger ones.
    """
    probe, curve = Probe(classifier, x, y), {}
    robust = probe.is_correct
    for radius in sorted(radii):
        if radius:
            robust = probe.survivors(probe.short_attacks(norm, radius, steps, seed), robust)
        curve[float(radius)] = float(robust.mean())
    return curve
