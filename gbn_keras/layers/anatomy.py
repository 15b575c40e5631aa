"""Tells the chooser what a classifier is made of."""

import keras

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
