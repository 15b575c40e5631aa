"""One gradient outside any attack, by the trace that the attacks share."""

import numpy as np

from gbn_keras.attacks import objectives
from gbn_keras.attacks.losses import UNTARGETED
from gbn_keras.calling.classifier import Classifier
from gbn_keras.gradients import Gradient, GradientResult


def slope_at(
    classifier: Classifier, gradient: Gradient, images: np.ndarray, labels: np.ndarray
) -> GradientResult:
    """Toward any mistake, for one batch of flattened images."""
    targets = objectives.Targets(labels.astype("int32"), np.full(len(labels), UNTARGETED, "int32"))
    loss, data = objectives.shared(objectives.Objective(objectives.target_lead, targets))
    return gradient(classifier, loss, images, data)
