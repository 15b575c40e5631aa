"""One gradient outside any attack, by the trace that the attacks share."""

import numpy as np

from gbn_keras.attacks import objectives
from gbn_keras.attacks.losses import UNTARGETED
from gbn_keras.calling.classifier import Classifier
from gbn_keras.gradients import Ascent, Gradient


def slope_at(
    classifier: Classifier, gradient: Gradient, images: np.ndarray, labels: np.ndarray
) -> Ascent:
    """Toward any mistake, for one batch of flattened images."""
    aim = objectives.Aim(labels.astype("int32"), np.full(len(labels), UNTARGETED, "int32"))
    loss, data = objectives.shared(objectives.Objective(objectives.target_lead, aim))
    return gradient(classifier, loss, images, data)
