"""Which method trains a classifier, and which gates it gets."""

from dataclasses import dataclass
from typing import Any

from gbn_core.source import Shape
from gbn_keras.choosing.radii import are_large
from gbn_keras.threat import ThreatModel

# RAMP's blend halves each epoch's change. Its authors train for 80 epochs.
FEWEST_EPOCHS_TO_BLEND = 30


@dataclass(frozen=True)
class Anatomy:
    """What the choices need to know of a classifier.

    Attributes:
        branches: The numbers of branches that its gated layers have. Empty if it has none.
        has_noise_gate: Whether a gate looks at the images' finest detail.
        may_gain_gates: Whether it will be built or converted to suit the method.
        must_gain_gates: Whether the user has said which gates it is to get.
        is_generative: Whether it is analysis by synthesis.
        is_lipschitz: Whether it is built for a proof.
    """

    branches: frozenset[int] = frozenset()
    has_noise_gate: bool = False
    may_gain_gates: bool = False
    must_gain_gates: bool = False
    is_generative: bool = False
    is_lipschitz: bool = False


def method_for(
    threat: ThreatModel, image_shape: Shape | None, anatomy: Anatomy
) -> tuple[str, dict[str, Any]]:
    """A method's name, and its arguments."""
    if anatomy.is_generative:
        return "abs", {}
    if anatomy.is_lipschitz:
        return "certified", {}
    fits = anatomy.branches == {threat.num_domains}
    # Gates that do not fit the threat, or cannot see it, would only give an attacker a choice.
    plain = {"tied_share": 1.0} if anatomy.branches else {}
    if are_large(threat, image_shape):
        if fits or anatomy.may_gain_gates:
            return "gbn-hardened", {}
        return "avg", {"attack": "hardened", **plain}
    # On photos, gates do no better than plain BN. They are trained for whoever has asked for them.
    if (fits and anatomy.has_noise_gate) or anatomy.must_gain_gates:
        return "gbn-fast", {}
    return "fast", plain


def gates_for(threat: ThreatModel | None, image_shape: Shape | None, sees_images: bool) -> str:
    """`sees_images` says whether a gate can reach from the images in [0, 1] to the layers."""
    has_detail = image_shape is not None and len(image_shape) == 3 and 1 not in image_shape[:2]
    # At a photo's radii an attack vanishes in the channels' means, and a pooled gate only guesses.
    is_photo = has_detail and not are_large(threat, image_shape)
    return "noise" if is_photo and sees_images else "pooled"


def gated_layers_for(gates: str) -> list[int] | None:
    """None is all. An attacker can steer a noise gate, and gains more the more layers it serves."""
    return [0] if gates == "noise" else None
