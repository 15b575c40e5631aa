"""ImageNet's residual networks (He et al., 2016), laid out so that timm's weights fit."""

import os
from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from gbn_core.errors import InputError, require_choice
from gbn_core.names import ROBUST_BACKBONE, ROBUST_STAGES, ROBUST_WEIGHTS, STEM_STRIDES
from gbn_keras.backend import Tensor
from gbn_keras.layers.conversion import GatedLayers
from gbn_keras.models.imagenet_weights import REPOSITORIES, read_weights, weights_file
from gbn_keras.models.packaged import pretrained
from gbn_keras.models.parts import Blueprint

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STAGES = 4
STEM_STRIDE = 4

# The blocks of each stage, and each block's convolutions as (size, multiple of the stage's width).
_LAYOUTS = {
    "resnet18": ((2, 2, 2, 2), ((3, 1), (3, 1))),
    "resnet50": ((3, 4, 6, 3), ((1, 1), (3, 1), (1, 4))),
}
_STORED_AS = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "bias": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def backbone(
    name: str,
    input_shape: Sequence[int],
    num_classes: int,
    normalization: str = "gbn",
    num_domains: int = 4,
    gates: str = "auto",
    gated_layers: GatedLayers = "auto",
    *,
    weights: str | os.PathLike[str] | None = "imagenet",
    stages: int | None = None,
    stem_stride: int = STEM_STRIDE,
    gating: str = "soft",
    synchronized: bool = False,
) -> keras.Model:
    """A network for photos that starts from ImageNet. It takes [0, 1], and standardises inside.

    The last layer is new, unless the stored one fits: ImageNet's has 1,000 classes.

    Args:
        name: `"resnet18"` or `"resnet50"`.
        input_shape: Of any size. Stored weights need 3 channels, or 1, which is repeated.
        weights: `"imagenet"` (timm's `a1_in1k`, downloaded once from the Hugging Face hub);
            `"tiny-imagenet"` (those of the pretrained model, which were trained against attacks,
            for up to 3 stages of ResNet-18); a `.safetensors` file with timm's or torchvision's
            names; or None.
        stages: How many to keep: by default all 4, or the 3 that `"tiny-imagenet"` has. Three have
            a quarter of ResNet-18's weights.
        stem_stride: 4; 2, without the first pooling; or 1, without the first convolution's stride
            either. Each halving keeps more of a small image, at about four times the arithmetic.

    `gbn_keras.models` describes the other arguments.
    """
    require_choice("A backbone's name", name, REPOSITORIES)
    if stages is None:
        stages = ROBUST_STAGES if weights == ROBUST_WEIGHTS else STAGES
    if isinstance(stages, bool) or stages not in range(1, STAGES + 1):
        raise InputError(f"`stages` must be from 1 to {STAGES}; got {stages!r}.")
    if stem_stride not in STEM_STRIDES:
        raise InputError(f"`stem_stride` must be 1, 2 or {STEM_STRIDE}; got {stem_stride!r}.")
    options = (normalization, num_domains, gates, gated_layers, gating, synchronized)
    plan = Blueprint(name, input_shape, num_classes, *options)
    images = plan.images()
    if weights is not None and images.shape[-1] not in (1, 3):
        raise InputError(
            f"Stored weights are for images with 1 or 3 channels; got {images.shape[-1]}. "
            "Train from nothing, with weights=None or `--weights none`."
        )
    if weights is not None and normalization == "none":
        raise InputError("Stored weights need their normalization layers. Pass weights=None.")
    stored = None if weights is None else _stored_weights(name, weights, stages)

    features = _unit(plan, _standardised(images), "conv1", "bn1", 64, 7, min(stem_stride, 2))
    features = layers.ReLU()(features)
    if stem_stride == STEM_STRIDE:
        # Nothing is negative after ReLU, so zeros serve as the pooling's padding.
        features = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(features))
    for stage, blocks in enumerate(_LAYOUTS[name][0][:stages]):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            features = _block(plan, features, f"layer{stage + 1}.{block}", 64 << stage, stride)
    model = plan.plain_classifier(images, layers.GlobalAveragePooling2D()(features))
    if stored is not None:
        _load(model, stored, weights)
    return plan.normalized(model)


def _standardised(images: Tensor) -> Tensor:
    if images.shape[-1] == 1:
        images = layers.Concatenate()([images] * 3)
    if images.shape[-1] != 3:
        return layers.Rescaling(4.0, -2.0)(images)
    return layers.Normalization(mean=MEAN, variance=np.square(DEVIATION).tolist())(images)


def _unit(
    plan: Blueprint,
    features: Tensor,
    convolution: str,
    normalization: str,
    channels: int,
    size: int,
    stride: int,
) -> Tensor:
    """A convolution and its normalization, under their names in the file."""
    # With a stride, Keras's "same" pads on one side only.
    is_padded_apart = stride > 1 and size > 1
    if is_padded_apart:
        features = layers.ZeroPadding2D(size // 2)(features)
    features = layers.Conv2D(
        channels,
        size,
        stride,
        "valid" if is_padded_apart else "same",
        use_bias=False,
        kernel_initializer="he_normal",
        name=convolution.replace(".", "_"),
    )(features)
    return plan.normalize(features, name=normalization.replace(".", "_"))


def _block(plan: Blueprint, inputs: Tensor, name: str, width: int, stride: int) -> Tensor:
    convolutions = _LAYOUTS[plan.name][1]
    strided = [size for size, _ in convolutions].index(3)
    features = inputs
    for index, (size, multiple) in enumerate(convolutions):
        names = f"{name}.conv{index + 1}", f"{name}.bn{index + 1}"
        features = layers.ReLU()(features) if index else features
        step = stride if index == strided else 1
        features = _unit(plan, features, *names, multiple * width, size, step)
    if stride > 1 or inputs.shape[-1] != features.shape[-1]:
        names = f"{name}.downsample.0", f"{name}.downsample.1"
        inputs = _unit(plan, inputs, *names, features.shape[-1], 1, stride)
    return layers.ReLU()(layers.Add()([features, inputs]))


def _stored_weights(
    name: str, weights: str | os.PathLike[str], stages: int
) -> dict[str, np.ndarray]:
    if weights != ROBUST_WEIGHTS:
        return read_weights(weights_file(name, weights))
    if name != ROBUST_BACKBONE or stages > ROBUST_STAGES:
        raise InputError(
            f"The {ROBUST_WEIGHTS} weights fit up to {ROBUST_STAGES} stages of {ROBUST_BACKBONE}; "
            f"got {stages} of {name}. Use that network, or start from imagenet."
        )
    return {key: each.numpy() for key, each in _by_stored_name(pretrained(ROBUST_WEIGHTS)).items()}


def _by_stored_name(model: keras.Model) -> dict[str, keras.Variable]:
    *trunk, head = model.layers
    return {
        f"{layer.name.replace('_', '.')}.{_STORED_AS[weight.name]}": weight
        for layer in trunk
        for weight in layer.weights
    } | {"fc.weight": head.kernel, "fc.bias": head.bias}


def _load(model: keras.Model, stored: dict[str, np.ndarray], source: object) -> None:
    shapes = {key: array.shape for key, array in stored.items()}
    targets = _by_stored_name(model)
    if shapes.get("fc.weight") != tuple(targets["fc.weight"].shape):
        del targets["fc.weight"], targets["fc.bias"]
    # A deeper network's file has all of a shallower one's names.
    last = [key for key in targets if key.startswith("layer")][-1][: len("layer1")]
    spare = [
        key
        for key in stored
        if "layer1" <= key[: len(last)] <= last and key.endswith(".weight") and key not in targets
    ]
    unfit = [key for key, to in targets.items() if shapes.get(key) != tuple(to.shape)]
    if unfit or spare:
        raise InputError(
            f"{source} does not hold the weights of {model.name}: {(unfit or spare)[0]} does not "
            f"fit. Give the file of {REPOSITORIES[model.name]}, or one with its names and shapes."
        )
    for key, weight in targets.items():
        weight.assign(stored[key])
