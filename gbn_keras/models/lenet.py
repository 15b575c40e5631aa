"""LeNet (LeCun et al., 1998)."""

from collections.abc import Sequence

import keras
from keras import layers

from gbn_keras.layers.conversion import GatedLayers
from gbn_keras.models.parts import Blueprint


def lenet(
    input_shape: Sequence[int],
    num_classes: int,
    normalization: str = "gbn",
    num_domains: int = 4,
    gates: str = "auto",
    gated_layers: GatedLayers = "auto",
    *,
    gating: str = "soft",
    synchronized: bool = False,
) -> keras.Model:
    """Two normalized 5x5 convolutions and three dense layers, for images of 16x16 or more.

    `gbn_keras.models` describes the arguments.
    """
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint("lenet", input_shape, num_classes, *options)
    features = images = plan.images(smallest_side=16)
    for channels in (6, 16):
        features = plan.normalize(layers.Conv2D(channels, 5)(features))
        # ReLU and max pooling commute, and in this order ReLU has a quarter of the work.
        features = layers.ReLU()(layers.MaxPooling2D()(features))
    features = layers.Flatten()(features)
    for units in (120, 84):
        features = layers.Dense(units, "relu")(features)
    return plan.classifier(images, features)
