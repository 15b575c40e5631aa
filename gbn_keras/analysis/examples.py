"""The same images in each domain."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from gbn_core.errors import InputError
from gbn_keras.analysis.guard import guarded
from gbn_keras.analysis.probe import Probe, require_gates
from gbn_keras.attacks import PGD, GateFooling
from gbn_keras.calling.wrapped import images_for
from gbn_keras.inputs import as_floats
from gbn_keras.threat import ThreatModel


@guarded
def domain_examples(
    classifier: keras.Model, x: Any, y: Any, threat: ThreatModel, *, steps: int = 20, seed: int = 0
) -> dict[str, np.ndarray]:
    """The images under "clean", and under each norm after a whole run of PGD on the real model."""
    probe = Probe(classifier, x, y)
    attacked = {
        norm: probe.ascended(
            PGD(norm, radius, steps=steps, step_size=2.5 * radius / steps, seed=seed)
        )
        for norm, radius in threat.radii.items()
    }
    return {"clean": probe.as_images(probe.images)} | attacked


@guarded
def gate_fooling_examples(
    classifier: keras.Model,
    x: Any,
    y: Any,
    threat: ThreatModel,
    *,
    branches: Mapping[str, int] | None = None,
    steps: int = 30,
    seed: int = 0,
) -> dict[str, np.ndarray]:
    """For each norm, the images changed to drive all gates to a wrong branch (Figure 4a).

    The images take the wrong branches in turn.

    Args:
        branches: Each norm's own branch. By default its domain in `threat`. For a norm that is left
            out, every branch is wrong.
    """
    probe = Probe(classifier, x, y)
    require_gates(probe.classifier)
    if branches is None:
        branches = {norm: threat.domain(norm) for norm in threat.norms}
    examples = {}
    for norm, radius in threat.radii.items():
        wrong = [each for each in range(probe.classifier.num_domains) if each != branches.get(norm)]
        attack = GateFooling(norm, radius, steps=steps, shrink=False, seed=seed)
        examples[norm] = probe.ascended(attack, np.resize(wrong, len(probe.labels)))
    return examples


def paired(classifier: keras.Model, examples: Mapping[str, Any]) -> np.ndarray:
    """The examples as one array of `(domains, images, ...)`."""
    arrays = [as_floats(images_for(classifier, each)) for each in examples.values()]
    if len({each.shape for each in arrays}) != 1 or min(len(arrays), len(arrays[0])) < 2:
        raise InputError(
            "`examples` must hold the same two or more images in two or more domains, as "
            f"`domain_examples` returns them; got shapes {[each.shape for each in arrays]}."
        )
    return np.stack(arrays)
