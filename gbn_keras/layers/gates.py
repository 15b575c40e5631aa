"""Gates: small networks from a layer's features to one logit for each domain."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras.backend import Tensor
from gbn_keras.layers.moments import example_moments
from gbn_keras.layers.routing import current_routing

Shape = tuple[int | None, ...]


def channel_statistics(mean: Tensor, variance: Tensor) -> Tensor:
    return ops.concatenate([mean, ops.sqrt(variance + 1e-4)], axis=-1)


@keras.saving.register_keras_serializable("gbn_keras")
class ChannelStatistics(keras.Layer):
    """Each example's channel means and standard deviations. Dense features pass through."""

    def call(self, features: Tensor) -> Tensor:
        if len(features.shape) == 2:
            return features
        return ops.cast(channel_statistics(*example_moments(features)), self.compute_dtype)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape if len(shape) == 2 else (shape[0], 2 * (shape[-1] or 0))


@keras.saving.register_keras_serializable("gbn_keras")
class FineDetail(keras.Layer):
    """How much of an image's finest detail passes each of a few heights, as log shares.

    Attacks on photos are faint beside the scene, and vanish in a channel's mean and deviation.
    But neighbouring pixels of a photo are alike, most of all in hue, and an attack's are not.
    """

    HEIGHTS = (1 / 255, 4 / 255, 16 / 255, 64 / 255)

    def call(self, images: Tensor) -> Tensor:
        images = ops.cast(images, "float32")
        rows = images[:, 1:] - images[:, :-1]
        detail = rows[:, :, 1:] - rows[:, :, :-1]
        # With the channels in front, a CPU works along whole rows.
        channels, detail = detail.shape[-1], ops.transpose(detail, (0, 3, 1, 2))
        brightness = ops.mean(detail, axis=1, keepdims=True)
        energies = [ops.square(brightness)]
        if channels > 1:
            energies.append(ops.mean(ops.square(detail - brightness), axis=1, keepdims=True))
        energy = ops.concatenate(energies, axis=1)
        squares = ops.square(energy)
        shares = [ops.mean(squares / (squares + height**4), (2, 3)) for height in self.HEIGHTS]
        return ops.cast(ops.log(ops.concatenate(shares, axis=1) + 1e-4), self.compute_dtype)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape[0], len(self.HEIGHTS) * min(shape[-1] or 0, 2)


def _noise(shape: Shape, policy: Any) -> list[keras.Layer]:
    if len(shape) != 4 or 1 in shape[1:3]:
        raise InputError(
            f"The noise gate needs images of at least 2x2; got shape {shape}. Use gate='pooled'."
        )
    return [
        FineDetail(dtype="float32"),
        layers.BatchNormalization(momentum=0.9, dtype="float32"),
        layers.Dense(128, "relu", dtype=policy),
    ]


def _pooled(shape: Shape, policy: Any) -> list[keras.Layer]:
    return [ChannelStatistics(dtype=policy), layers.Dense(32, "relu", dtype=policy)]


def _fc(shape: Shape, policy: Any) -> list[keras.Layer]:
    return [layers.Flatten(dtype=policy), layers.Dense(512, "relu", dtype=policy)]


def _conv(shape: Shape, policy: Any) -> list[keras.Layer]:
    if len(shape) != 4:
        raise InputError(
            f"The conv gate needs image features; got shape {shape}. Use gate='pooled' or 'fc'."
        )
    channels = shape[-1] or 0
    options = {"use_bias": False, "activation": "relu", "dtype": policy}
    return [
        layers.Conv2D(channels, 3, padding="same", **options),
        layers.ZeroPadding2D(1, dtype=policy),
        layers.Conv2D(2 * channels, 3, strides=2, **options),
        layers.Flatten(dtype=policy),
    ]


GATES: dict[str, Callable[[Shape, Any], list[keras.Layer]]] = {
    "pooled": _pooled,
    "conv": _conv,
    "fc": _fc,
    "noise": _noise,
}


def make_gate(kind: str, shape: Shape, num_domains: int, policy: Any) -> keras.Layer:
    """A built gate for features of `shape`, which includes the batch axis."""
    if kind not in ("pooled", "noise") and None in shape[1:]:
        raise InputError(
            f"The {kind} gate needs features of a fixed size; got shape {shape}. "
            "Use gate='pooled', which takes any size."
        )
    gate = keras.Sequential(
        [*GATES[kind](shape, policy), layers.Dense(num_domains, dtype=policy)], name="gate"
    )
    gate.dtype_policy = policy
    # The pooled gate is built for any size, so that the layer takes any.
    sizes = [None] * (len(shape) - 2) if kind == "pooled" else shape[1:-1]
    gate.build((None, *sizes, shape[-1]))
    return gate


def run_gate(gate: Any, features: Tensor, training: bool) -> Tensor:
    """The gate's float32 logits, which the current routing records."""
    # The gate loss trains the gate alone.
    inputs = ops.stop_gradient(features) if training else features
    logits = ops.cast(gate(inputs, training=training), "float32")
    current_routing().gate_logits.append(logits)
    return logits


def logits_behind(probabilities: Tensor) -> Tensor:
    """The logits of a gate that stands outside the layer, recorded once for all its readers."""
    route = current_routing()
    for known, logits in route.shared:
        if known is probabilities:
            return logits
    logits = ops.log(ops.maximum(ops.cast(probabilities, "float32"), 1e-30))
    route.shared.append((probabilities, logits))
    route.gate_logits.append(logits)
    return logits


@keras.saving.register_keras_serializable("gbn_keras")
class SharedGate(keras.Layer):
    """One gate for many layers (the paper's Appendix E.7).

    It maps features to float32 domain probabilities, the second input of every
    `GatedBatchNormalization(gate=None)`.

    Args:
        num_domains: The number of branches that the layers have.
        gate: `"pooled"`, `"conv"`, `"fc"`, or `"noise"`, which is for the images themselves.
    """

    def __init__(self, num_domains: int = 4, gate: str = "conv", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_count("num_domains", num_domains)
        require_choice("gate", gate, GATES)
        self.num_domains = num_domains
        self.kind = gate

    def build(self, shape: Shape) -> None:
        self.gate = make_gate(self.kind, tuple(shape), self.num_domains, self.dtype_policy)
        self.gate.trainable = self.trainable

    def call(self, features: Tensor, training: bool = False) -> Tensor:
        route = current_routing()
        if not route.needs_gates:
            return ops.zeros((ops.shape(features)[0], self.num_domains), "float32")
        logits = run_gate(self.gate, features, bool(training))
        probabilities = ops.softmax(logits)
        route.shared.append((probabilities, logits))
        return probabilities

    def compute_output_spec(self, features: Any, training: bool = False) -> keras.KerasTensor:
        return keras.KerasTensor((features.shape[0], self.num_domains), "float32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_domains": self.num_domains, "gate": self.kind}
