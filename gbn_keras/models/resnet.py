"""Residual networks (He et al., 2016), with the 3x3 stem that suits small images."""

from collections.abc import Sequence

import keras
from keras import layers

from gbn_keras.backend import Tensor
from gbn_keras.layers.conversion import GatedLayers
from gbn_keras.models.parts import Blueprint, convolve


def resnet20(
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
    """ResNet-20: 16 to 64 channels and 19 normalization layers, for images of any size.

    `gbn_keras.models` describes the arguments.
    """
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint("resnet20", input_shape, num_classes, *options)
    return _resnet(plan, stem_channels=16, blocks_by_stage=(3, 3, 3))


def resnet34(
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
    """ResNet-34: 64 to 512 channels and 33 normalization layers, for images of any size.

    `gbn_keras.models` describes the arguments.
    """
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint("resnet34", input_shape, num_classes, *options)
    return _resnet(plan, stem_channels=64, blocks_by_stage=(3, 4, 6, 3))


def _resnet(plan: Blueprint, stem_channels: int, blocks_by_stage: Sequence[int]) -> keras.Model:
    images = plan.images()
    features = layers.ReLU()(plan.normalize(convolve(images, stem_channels)))
    for stage, blocks in enumerate(blocks_by_stage):
        for block in range(blocks):
            features = _block(plan, features, stride=2 if stage and not block else 1)
    return plan.classifier(images, layers.GlobalAveragePooling2D()(features))


def _block(plan: Blueprint, features: Tensor, stride: int) -> Tensor:
    channels = features.shape[-1] * stride
    residual = layers.ReLU()(plan.normalize(convolve(features, channels, stride=stride)))
    residual = plan.normalize(convolve(residual, channels))
    shortcut = features if stride == 1 else convolve(features, channels, 1, stride)
    return layers.ReLU()(layers.Add()([residual, shortcut]))
