"""Training for a proof."""

import functools
import math
from dataclasses import dataclass

import keras
from keras import ops

from gbn_core.certified import NoProof
from gbn_core.errors import InputError
from gbn_keras.backend import Tensor
from gbn_keras.certificates.proof import constants_of, parts_of_network
from gbn_keras.layers.inspection import is_wrapper
from gbn_keras.layers.lipschitz import LipschitzLayer
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.memory import Memory
from gbn_keras.methods.step import Step

WARMUP_SHARE = 0.3
# The multiple of the radii to train for, so that unseen images reach the radii themselves.
MARGIN = 1.5


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class Certified(Method):
    """Trains `gbn.models.lipschitz_net` to lead by the gap that proves the threat's radii.

    Nothing is attacked. Each wrong logit is raised by what a change of the image could add to it,
    but never above the right one, so that images which cannot be certified still teach the classes.
    Validation logs `certified_accuracy`, an estimate that leaves rounding out.
    """

    is_adversarial = attacks_in_validation = False
    certifies = True

    def make_memory(self, classifier: keras.Model) -> Memory:
        try:
            _network(classifier)
        except NoProof as error:
            raise InputError(
                f"The method certified trains only gbn.models.lipschitz_net; got {classifier.name}."
                " Leave out --model, or build that network."
            ) from error
        return Memory()

    def warmup_length(self, epochs: Tensor) -> Tensor:
        return self.warmup_epochs or ops.multiply(epochs, WARMUP_SHARE)

    def examples(self, step: Step) -> dict[str, Examples]:
        return {"clean": Examples(step.images)}

    def loss(self, step: Step, logits: dict[str, Tensor]) -> Tensor:
        gaps, needed = _gaps(step, logits["clean"])
        shares = ops.clip(ops.divide_no_nan(gaps, needed), 0.0, MARGIN * step.warmup)
        return step.loss(logits["clean"] + ops.stop_gradient(shares) * needed)

    def is_certified(self, step: Step, logits: Tensor) -> Tensor:
        gaps, needed = _gaps(step, logits)
        return ops.cast(ops.all(gaps >= needed, axis=1), "float32")


def _network(classifier: keras.Model) -> tuple[list[LipschitzLayer], keras.layers.Dense]:
    is_plain_wrapper = is_wrapper(classifier) and not classifier.preprocessing.has_values
    return parts_of_network(classifier.model if is_plain_wrapper else classifier)


def _gaps(step: Step, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The right class's lead over each class, and the lead that would prove all the radii."""
    body, head = _network(step.classifier.model)
    bounds = [layer.intended for layer in body]
    l1, l2 = math.prod(each.l1 for each in bounds), math.prod(each.l2 for each in bounds)
    constants = constants_of(l1, l2, step.classifier.image_shape)
    reaches = (radius * constants[norm] for norm, radius in step.threat.radii.items())
    reach = functools.reduce(ops.maximum, reaches)
    rows, is_own = ops.transpose(head.kernel), ops.one_hot(step.labels, head.units)
    differences = ops.expand_dims(is_own @ rows, 1) - rows
    slopes = ops.sqrt(ops.sum(ops.square(differences), axis=2) + 1e-12) * (1 - is_own)
    return ops.sum(logits * is_own, axis=1, keepdims=True) - logits, reach * slopes
