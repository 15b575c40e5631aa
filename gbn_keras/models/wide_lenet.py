"""The MNIST network of Madry et al. (2018), on which MSD, MAX and AVG were published."""

from collections.abc import Sequence

import keras
from keras import layers

from gbn_keras.layers.conversion import GatedLayers
from gbn_keras.models.parts import Blueprint


def wide_lenet(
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
    """Two padded 5x5 convolutions and a dense layer of 1,024, for images of 4x4 or more.

    As published it has `normalization="none"`. `gbn_keras.models` describes the arguments.
    """
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint("wide_lenet", input_shape, num_classes, *options)
    features = images = plan.images(smallest_side=4)
    for channels in (32, 64):
        features = plan.normalize(layers.Conv2D(channels, 5, padding="same")(features))
        features = layers.ReLU()(layers.MaxPooling2D()(features))
    return plan.classifier(images, layers.Dense(1024, "relu")(layers.Flatten()(features)))
