"""A network's constants from its stored weights, and the radii that follow from its logits."""

import math
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
from keras import ops
from scipy.spatial.distance import cdist

from gbn_core.certified import LostProof, NoProof
from gbn_core.names import NORMS
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.layers.inspection import all_layers, is_stock
from gbn_keras.layers.lipschitz import (
    GREY,
    UNDERFLOW,
    Filters,
    Fold,
    LipschitzLayer,
    Patches,
    Pixels,
    rounding,
    stored,
)

# Magnitudes up to this, and divisors down to its inverse, keep every step within float32's range.
LARGEST = 1e12
# Covers float64's rounding in the constants, and float32's in the last steps to a radius.
SAFETY = 1 + 2.0**-20


def parts_of_network(model: keras.Layer) -> tuple[list[LipschitzLayer], keras.layers.Dense]:
    """The bounded layers, and the last. Anything that the proof does not know is refused."""
    name = f"The model {model.name}"
    if not any(isinstance(layer, LipschitzLayer) for layer in all_layers(model)):
        raise NoProof(name)
    remedy = "Use the model as gbn.models.lipschitz_net built it"
    if not is_stock(model, keras.Sequential) or len(model.layers) < 3 or not model.built:
        raise LostProof(name, f"its layers are part of another model. {remedy}")
    *body, _, head = model.layers
    fixed: dict[int, tuple[type, ...]] = {0: (Pixels,), 1: (Filters, Patches, Fold)}
    fixed |= {len(body): (keras.layers.Flatten,), len(body) + 1: (keras.layers.Dense,)}
    for place, layer in reversed(list(enumerate(model.layers))):
        if not any(is_stock(layer, kind) for kind in fixed.get(place, (Patches, Fold))):
            raise LostProof(name, f"layers were added or replaced near {layer.name}. {remedy}")
    if head.activation is not keras.activations.linear or head.lora_enabled or head.units < 2:
        raise LostProof(
            name, f"{head.name} is no plain layer with a logit for each class. {remedy}"
        )
    return body, head


def constants_of(l1: float, l2: float, shape: tuple[int, ...]) -> dict[str, float]:
    """How far the features move for a change of 1 in each norm, from the layers' products."""
    return {"l1": l1, "l2": l2, "linf": l2 * math.sqrt(math.prod(shape))}


@dataclass(frozen=True)
class Proof:
    """
    Attributes:
        constants: For each norm, the most that a change of size 1 moves the features.
        slopes: For each two classes, the most that features which move by 1 change their gap.
        allowances: For each two classes, the part of their gap that rounding could account for,
            if two images are grey.
        growths: What each of the two adds to that, for each unit of its l2 distance from grey.
        values: Of an image.
    """

    constants: dict[str, float]
    slopes: np.ndarray
    allowances: np.ndarray
    growths: np.ndarray
    values: int

    @classmethod
    def of(cls, model: keras.Model) -> Self:
        # By name, since the trainer's module builds on this one.
        if is_stock(model, keras.saving.get_registered_object("gbn_keras>AdversarialModel")):
            model = model.classifier
        body, head = parts_of_network(model)
        name = f"The model {model.name}"
        dtypes = {model.inputs[0].dtype, *(each.dtype_policy.name for each in all_layers(model))}
        if other := dtypes - {"float32"}:
            remedy = "Build lipschitz_net with the same arguments, and give it these weights"
            raise LostProof(name, f"it computes in {min(other)}, and not in float32. {remedy}")
        if not all(np.abs(weight).max() < LARGEST for weight in model.get_weights()):
            raise LostProof(name, "some of its weights are huge or not numbers. Train it again")
        shape = tuple(model.input_shape[1:])
        # What follows is linear in a clipped image's distance from grey. These are its extremes.
        spread = np.array([0, GREY * math.sqrt(math.prod(shape))])
        grey = ops.full((1, *shape), GREY, "float32")
        l1, l2, error, length, peak = 1.0, 1.0, 0 * spread, spread[1] + spread, 0.0
        for layer in body:
            bounds = layer.bounds(tuple(grey.shape[1:]))
            l1, l2 = l1 * bounds.l1, l2 * bounds.l2
            error = bounds.l2 * error + bounds.relative * length + bounds.absolute
            with backend.true_float32():
                grey = layer(grey, training=False)
            # Of the features as computed. Grey's own were rounded too.
            centre = np.linalg.norm(ops.convert_to_numpy(grey).astype("float64"))
            length = float(centre) + l2 * spread + 2 * error + UNDERFLOW
            peak += length[1]
        rows = stored(head.kernel).T
        largest_bias = np.abs(stored(head.bias)).max() if head.use_bias else 0.0
        largest_logit = (np.linalg.norm(rows, axis=1).max() + UNDERFLOW) * length + largest_bias
        if not peak + largest_logit[1] < LARGEST:
            raise LostProof(name, "its features could overflow. Train it again")
        slopes = cdist(rows, rows)
        # Two logits are rounded, at the image and at the changed one, and then subtracted.
        logit_error = rounding(rows.shape[1] + 3) * (largest_logit + UNDERFLOW)
        least, most = (2 * error[at] * slopes + 4 * logit_error[at] for at in range(2))
        growths = (most - least) / (2 * spread[1])
        return cls(constants_of(l1, l2, shape), slopes, least, growths, math.prod(shape))

    def radii(self, images: Tensor, logits: Tensor, ops: Any = np) -> Tensor:
        """Float32 `(batch, 3)`, in the order l1, l2, linf. `ops` has NumPy's names."""
        best = ops.argmax(logits, axis=1)

        def of_best(table: np.ndarray) -> Tensor:
            return ops.take(table.astype("float32"), best, axis=0)

        centred = ops.reshape(ops.clip(images, 0.0, 1.0) - np.float32(GREY), (-1, self.values))
        distances = ops.sqrt(ops.sum(centred * centred, axis=1, keepdims=True))
        # The predicted class is no rival of its own.
        own = np.eye(len(self.slopes), dtype=bool)
        allowances = of_best(np.where(own, -4 * LARGEST, SAFETY * self.allowances))
        # Both images are this far from grey, apart from the change. The distance is rounded too.
        growths = 2 * SAFETY * (1 + rounding(self.values + 16)) * self.growths
        allowances += of_best(growths) * distances
        gaps = ops.max(logits, axis=1, keepdims=True) - logits - allowances
        # A change also takes the image further from grey, by at most its l2 length.
        lengths = {"l1": 1, "l2": 1, "linf": math.sqrt(self.values)}
        costs = [self.slopes * self.constants[n] + self.growths * lengths[n] for n in NORMS]
        per_gap = 1 / (SAFETY * np.maximum(np.stack(costs, axis=2), 1 / LARGEST))
        radii = ops.min(ops.expand_dims(gaps, 2) * of_best(per_gap), axis=1)
        return ops.maximum(radii, np.float32(0))
