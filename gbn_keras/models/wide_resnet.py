"""Wide residual networks (Zagoruyko and Komodakis, 2016)."""

from collections.abc import Iterable, Sequence

import keras
from keras import layers

from gbn_core.errors import InputError, require_count
from gbn_keras.backend import Tensor
from gbn_keras.models.parts import Blueprint, convolve


def wide_resnet(
    input_shape: Sequence[int],
    num_classes: int,
    normalization: str = "gbn",
    num_domains: int = 4,
    gates: str = "pooled",
    gated_layers: Iterable[int] | None = None,
    *,
    gating: str = "soft",
    synchronized: bool = False,
    depth: int = 28,
    width: int = 10,
) -> keras.Model:
    """WRN-`depth`-`width`, which has `depth - 3` normalization layers, for images of any size.

    `gbn_keras.models` describes the arguments that all architectures take.
    """
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint(f"wrn_{depth}_{width}", input_shape, num_classes, *options)
    require_count("width", width)
    require_count("depth", depth, minimum=10)
    if depth % 6 != 4:
        raise InputError(f"`depth` must be 6n + 4, such as 16, 22 or 28; got {depth}.")
    images = plan.images()
    features = convolve(images, 16)
    for stage, channels in enumerate((16, 32, 64)):
        for block in range((depth - 4) // 6):
            stride = 2 if stage and not block else 1
            features = _block(plan, features, channels * width, stride)
    features = layers.ReLU()(plan.normalize(features))
    return plan.classifier(images, layers.GlobalAveragePooling2D()(features))


def _block(plan: Blueprint, features: Tensor, channels: int, stride: int) -> Tensor:
    activated = layers.ReLU()(plan.normalize(features))
    residual = layers.ReLU()(plan.normalize(convolve(activated, channels, stride=stride)))
    keeps_shape = stride == 1 and features.shape[-1] == channels
    shortcut = features if keeps_shape else convolve(activated, channels, 1, stride)
    return layers.Add()([convolve(residual, channels), shortcut])
