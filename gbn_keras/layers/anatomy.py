"""Tells the chooser what a classifier is made of."""

import keras
import numpy as np

from gbn_core.errors import InputError
from gbn_keras.choosing.method import Anatomy
from gbn_keras.layers.gates import SharedGate
from gbn_keras.layers.inspection import all_layers, gated_layers
from gbn_keras.layers.lipschitz import LipschitzLayer
from gbn_keras.layers.synthesis import Synthesis


def anatomy_of(classifier: keras.Model) -> Anatomy:
    inside = all_layers(classifier)
    return Anatomy(
        branches=frozenset(layer.num_domains for layer in gated_layers(classifier)),
        has_noise_gate=any(isinstance(e, SharedGate) and e.kind == "noise" for e in inside),
        is_generative=any(isinstance(each, Synthesis) for each in inside),
        is_lipschitz=any(isinstance(each, LipschitzLayer) for each in inside),
    )


def kernel_scale_of(classifier: keras.Model) -> float | None:
    """The root mean square of the median kernel that trains."""
    kernels = [each.numpy() for each in classifier.trainable_weights if len(each.shape) > 1]
    scales = [np.sqrt(np.square(each, dtype="float64").mean()) for each in kernels]
    return float(np.median(scales)) if scales else None


def refuse_if_certified(classifier: keras.Model) -> None:
    """Comes before any advice to add normalization layers, which would void a proof."""
    if anatomy_of(classifier).is_lipschitz:
        raise InputError(
            f"{classifier.name} can have no gates or other normalization, since its certificates "
            "would not hold. Train it with the method certified, or choose another model."
        )
