"""Residual networks that activate before they convolve: wide ones, and PreAct ResNet-18."""

from collections.abc import Sequence

import keras
from keras import layers

from gbn_core.errors import InputError, require_count
from gbn_keras.backend import Tensor
from gbn_keras.layers.conversion import GatedLayers
from gbn_keras.models.parts import Blueprint, convolve


def wide_resnet(
    input_shape: Sequence[int],
    num_classes: int,
    normalization: str = "gbn",
    num_domains: int = 4,
    gates: str = "auto",
    gated_layers: GatedLayers = "auto",
    *,
    gating: str = "soft",
    synchronized: bool = False,
    depth: int = 28,
    width: int = 10,
) -> keras.Model:
    """WRN-`depth`-`width` (Zagoruyko and Komodakis, 2016), for images of any size.

    It has `depth - 3` normalization layers. `gbn_keras.models` describes the other arguments.
    """
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint(f"wrn_{depth}_{width}", input_shape, num_classes, *options)
    require_count("width", width)
    require_count("depth", depth, minimum=10)
    if depth % 6 != 4:
        raise InputError(f"`depth` must be 6n + 4, such as 16, 22 or 28; got {depth}.")
    widths = [channels * width for channels in (16, 32, 64)]
    return preactivated_resnet(plan, (16, 3, 1), widths, (depth - 4) // 6, "relu")


def preact_resnet18(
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
    """With softplus, as E-AT and RAMP were published on it, for images of any size.

    `gbn_keras.models` describes the arguments.
    """
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint("preact_resnet18", input_shape, num_classes, *options)
    widths = (64, 128, 256, 512)
    return preactivated_resnet(plan, (64, 3, 1), widths, 2, "softplus")


def preactivated_resnet(
    plan: Blueprint,
    stem: tuple[int, int, int],  # channels, size and stride
    widths: Sequence[int],
    blocks: int,
    activation: str,
) -> keras.Model:
    def activated(features: Tensor) -> Tensor:
        layer = layers.ReLU() if activation == "relu" else layers.Activation(activation)
        return layer(plan.normalize(features))

    images = plan.images()
    features = convolve(images, *stem)
    for stage, channels in enumerate(widths):
        for block in range(blocks):
            stride, inputs = 2 if stage and not block else 1, activated(features)
            residual = activated(convolve(inputs, channels, stride=stride))
            keeps_shape = stride == 1 and features.shape[-1] == channels
            shortcut = features if keeps_shape else convolve(inputs, channels, 1, stride)
            features = layers.Add()([convolve(residual, channels), shortcut])
    return plan.classifier(images, layers.GlobalAveragePooling2D()(activated(features)))
