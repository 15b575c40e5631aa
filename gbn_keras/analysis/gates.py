"""Where the gates send each domain (the paper's Figure 4a and b)."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_keras.analysis.guard import guarded
from gbn_keras.analysis.probe import checked_victim, require_gates
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.layers.routing import routing


@guarded
def gate_confusion(classifier: keras.Model, examples: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """For each domain, `(gates, branches)`: the share of its images that a gate sends to a branch.

    The column of the domain's own branch is each gate's accuracy on it.
    """
    return {name: _shares(*checked_victim(classifier, images)) for name, images in examples.items()}


def _shares(victim: Classifier, images: np.ndarray) -> np.ndarray:
    require_gates(victim)

    def choices(points: Tensor) -> Tensor:
        with routing() as seen:
            victim.logits(points)
        return ops.stack([ops.argmax(gate, axis=-1) for gate in seen.gate_logits], axis=1)

    chosen = victim.in_batches("gate choices", choices, images)
    return np.eye(victim.num_domains)[chosen].mean(0)
