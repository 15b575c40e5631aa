"""VGG (Simonyan and Zisserman, 2015), with the narrow head that suits small images."""

from collections.abc import Sequence

import keras
from keras import layers

from gbn_keras.layers.conversion import GatedLayers
from gbn_keras.models.parts import Blueprint, convolve


def vgg16(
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
    """VGG-16: 13 normalized convolutions and three dense layers, for images of any size.

    `gbn_keras.models` describes the arguments.
    """
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint("vgg16", input_shape, num_classes, *options)
    features = images = plan.images()
    for channels, convolutions in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(convolutions):
            features = layers.ReLU()(plan.normalize(convolve(features, channels)))
        features = layers.MaxPooling2D(padding="same")(features)
    features = layers.GlobalAveragePooling2D()(features)
    for _ in range(2):
        features = layers.Dense(512, "relu")(features)
    return plan.classifier(images, features)
