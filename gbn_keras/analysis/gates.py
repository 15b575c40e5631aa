"""Where the gates send each domain (the paper's Figure 4a and b)."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from gbn_keras.analysis.guard import guarded
from gbn_keras.analysis.probe import classifier_and_images, require_gates
from gbn_keras.attacks.gate_aware import gate_choices
from gbn_keras.calling.classifier import Classifier


@guarded
def gate_confusion(classifier: keras.Model, examples: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """For each domain, `(gates, branches)`: the share of its images that a gate sends to a branch.

    The column of the domain's own branch is each gate's accuracy on it.
    """
    return {
        name: _shares(*classifier_and_images(classifier, images))
        for name, images in examples.items()
    }


def _shares(classifier: Classifier, images: np.ndarray) -> np.ndarray:
    require_gates(classifier)
    chosen = gate_choices(classifier, images, only_choosing=False)
    return np.eye(classifier.num_domains)[chosen].mean(0)
