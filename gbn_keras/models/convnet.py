"""A small, wide network of strided convolutions."""

from collections.abc import Sequence

import keras
from keras import layers

from gbn_keras.layers.conversion import GatedLayers
from gbn_keras.models.parts import Blueprint


def convnet(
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
    """Three normalized convolutions and two dense layers, for images of 20x20 or more.

    On MNIST it has ten times LeNet's weights. `gbn_keras.models` describes the arguments.
    """
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint("convnet", input_shape, num_classes, *options)
    features = images = plan.images(smallest_side=20)
    # Strides in place of pooling: a CPU then spends its time on products, not on memory.
    for channels, size, stride in ((32, 6, 2), (64, 4, 2), (128, 3, 1)):
        features = layers.Conv2D(channels, size, stride, use_bias=False)(features)
        features = layers.ReLU()(plan.normalize(features))
    return plan.classifier(images, layers.Dense(256, "relu")(layers.Flatten()(features)))
