"""A small, wide network whose first gate chooses which intensities to believe."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from gbn_keras.backend import Tensor
from gbn_keras.layers.conversion import GatedLayers
from gbn_keras.models.parts import Blueprint

# Each band rises from 0 to 1 between these intensities. The outer ends lie beyond [0, 1], so that
# black and white pixels keep a gradient.
BANDS = ((-0.02, 1 / 3), (1 / 3, 2 / 3), (2 / 3, 1.02), (-0.02, 1.02))


def bandnet(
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
    """`convnet` on normalized bands of intensity: dark, middle, light and all.

    Noise within linf 0.3 of black or white leaves the middle band alone. A gate that sees such
    noise can therefore shut it out, and keep the whole range for other images.
    `gbn_keras.models` describes the arguments.
    """
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint("bandnet", input_shape, num_classes, *options)
    images = plan.images(smallest_side=20)
    features = plan.normalize(_bands(images))
    for channels, size, stride in ((32, 3, 1), (64, 4, 2), (128, 3, 1)):
        features = layers.Conv2D(channels, size, stride, use_bias=False)(features)
        features = layers.ReLU()(plan.normalize(features))
    return plan.classifier(images, layers.Dense(256, "relu")(layers.Flatten()(features)))


def _bands(images: Tensor) -> Tensor:
    """A channel for each band of each value in a 2x2 block. It has nothing to learn."""
    values = 4 * images.shape[-1]
    low, high = np.array(BANDS).T
    spread = layers.Conv2D(values * len(BANDS), 2, 2, trainable=False, name="bands")
    features = spread(images)
    kernel = np.kron(np.eye(values), 1 / (high - low)).reshape(spread.kernel.shape)
    spread.set_weights([kernel, np.tile(-low / (high - low), values)])
    return layers.ReLU(max_value=1)(features)
