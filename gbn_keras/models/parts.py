"""What the architectures share. Each is built with stock BatchNormalization, then converted."""

from collections.abc import Sequence
from dataclasses import dataclass

import keras
from keras import layers

from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras.backend import Tensor
from gbn_keras.layers.conversion import GatedLayers, check_gate_options, choose_layers, convert

NORMALIZATIONS = ("gbn", "bn", "mn", "none")


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise InputError(f"`input_shape` must be (height, width, channels); got {shape!r}.")
    for axis, size in enumerate(shape):
        require_count(f"input_shape[{axis}]", size)
    return tuple(map(int, shape))


@dataclass(frozen=True)
class Blueprint:
    """An architecture's checked arguments, and the layers that depend on them."""

    name: str
    input_shape: Sequence[int]
    num_classes: int
    normalization: str
    num_domains: int
    gates: str
    gated_layers: GatedLayers
    gating: str
    synchronized: bool

    def __post_init__(self) -> None:
        require_count("num_classes", self.num_classes)
        require_choice("normalization", self.normalization, NORMALIZATIONS)
        check_gate_options(self.num_domains, self.gates, self.gating)

    def images(self, smallest_side: int = 1) -> Tensor:
        shape = checked_shape(self.input_shape)
        if min(shape[:2]) < smallest_side:
            raise InputError(
                f"{self.name} needs images of at least {smallest_side}x{smallest_side}, channels "
                f"last; got shape {shape}. Use larger images, or resnet20, which takes any."
            )
        return keras.Input(shape, dtype="float32", name="images")

    def normalize(self, features: Tensor, name: str | None = None) -> Tensor:
        if self.normalization == "none":
            return features
        return layers.BatchNormalization(
            momentum=0.9, epsilon=1e-5, synchronized=self.synchronized, name=name
        )(features)

    def classifier(self, images: Tensor, features: Tensor) -> keras.Model:
        """The finished model, with a dense layer from `features` to the logits."""
        return self.normalized(self.plain_classifier(images, features))

    def plain_classifier(self, images: Tensor, features: Tensor) -> keras.Model:
        logits = layers.Dense(int(self.num_classes), dtype="float32", name="logits")(features)
        return keras.Model(images, logits, name=self.name)

    def normalized(self, model: keras.Model) -> keras.Model:
        """`model`, or a copy with the normalization that was asked for."""
        if self.normalization == "none":
            return model
        if self.normalization == "bn":
            if not isinstance(self.gated_layers, str):  # A wrong index is a mistake here too.
                choose_layers(model, self.gated_layers)
            return model
        return convert(
            model,
            self.num_domains,
            gates=self.gates,
            gated_layers=self.gated_layers,
            gating=self.gating,
            normalization=self.normalization,
        )


def convolve(features: Tensor, channels: int, size: int = 3, stride: int = 1) -> Tensor:
    """A padded convolution with no bias, which normalization would cancel."""
    return layers.Conv2D(
        channels, size, stride, padding="same", use_bias=False, kernel_initializer="he_normal"
    )(features)
