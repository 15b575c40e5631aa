"""A whole run's settings, by the names of a recipe's keys."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gbn_core.errors import InputError
from gbn_core.names import (
    BACKBONE_KEYS,
    BACKBONES,
    DENSE_L1,
    LIPSCHITZ,
    ROBUST_STAGES,
    ROBUST_WEIGHTS,
)
from gbn_keras.choosing.balance import are_unequal, most_balanced_epochs
from gbn_keras.choosing.method import Anatomy, method_for
from gbn_keras.choosing.mirroring import mirroring_keeps_classes
from gbn_keras.choosing.radii import are_large, are_two_valued, threat_for
from gbn_keras.threat import NORMS, ThreatModel

Keys = dict[str, Any]

MINUTES = 20.0
# What a CPU and a GPU can afford. The GPU's values have not been tuned.
SIDE = {False: 64, True: 128}
STAGES = {False: 3, True: 4}
SMALLEST_FOR_LENET = 16
# Of the images that the robust weights were trained on.
ROBUST_PIXELS = 64 * 64
# On Fashion-MNIST, `convnet` from nothing is ahead of ImageNet's weights at equal time.
SIDES_FOR_CONVNET = range(20, 49)
FEW_IMAGES, MANY_IMAGES = 1000, 10_000
# Validating an image costs as much as training on it 15 times, which a short run cannot spare.
VALIDATED_PER_MINUTE, FEWEST_VALIDATED, MOST_VALIDATED = 8, 32, 128
# If time allows: enough epochs for this many steps, within these bounds.
STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 600, 5, 100
# Test images to attack: the most within a budget, and the number without one.
MOST_EXAMPLES, EXAMPLES = 1000, 100
ONE_GRADIENT = ("fast", "gbn-fast")
# Over more steps than these, a model can learn to foil sparse l1 steps, unseen by validation.
MOST_STEPS_FOR_SPARSE_L1 = 5000

# Tuned on held-out training images.
ADAM = {
    "photos": {"learning_rate": 0.008, "weight_decay": 0.05},
    "digits": {"learning_rate": 0.005},
}
# The root mean square of the kernels on which the photos' rate was tuned, and its lowest share.
TUNED_KERNEL_SCALE, LOWEST_RATE_SHARE = 0.16, 0.125
# For photos that are not small. Erasing makes room for Muon, which alone overfits few images.
FROM_ROBUST_WEIGHTS: Keys = {"optimizer": "muon", "learning_rate": 0.005, "erase": 0.5}
# Few photos are soon learned by heart, so the decay of their short epochs is raised.
DECAY_AN_EPOCH, MOST_DECAY = 16, 0.4
# The usual values, which have not been tuned.
SGD = {"learning_rate": 0.03, "momentum": 0.9, "weight_decay": 0.0005}
# Each of its predictions is a slow search.
SYNTHESIS: Keys = {
    "model": "analysis_by_synthesis",
    "epochs": 8,
    "batch_size": 128,
    "learning_rate": 0.002,
    "schedule": "one-cycle",
    "validation_examples": 100,
    "validate_every": 8,
    "suite": "pgd",
    "examples": 10,
}
# Such a network fits its images loosely, so it gains from many epochs.
CERTIFIED: Keys = {
    "epochs": 400,
    "learning_rate": 0.008,
    "weight_decay": 0.0,
    "warmup_epochs": 0.0,
    "batch_size": 64,
}
# Only few images can be learned by heart, and shifts would slow the learning of many.
CERTIFIED_ON_MANY: Keys = {"crop": 0, "batch_size": 128, "learning_rate": 0.004}


@dataclass(frozen=True)
class Observations:
    """What was seen before a run.

    Attributes:
        images: A sample of the training images in [0, 1], with all classes alike.
        sample_labels: Theirs.
        labels: Those of all training images.
        anatomy: Of the model to fine-tune, if there is one.
        kernel_scale: The root mean square of its median kernel, if it was trained against attacks.
    """

    images: np.ndarray
    sample_labels: np.ndarray
    labels: np.ndarray
    anatomy: Anatomy | None
    kernel_scale: float | None
    has_gpu: bool


def image_size_for(stored: tuple[int, int, int], has_gpu: bool) -> tuple[int, int]:
    """Each side is cut down to what the device can afford. Nothing is enlarged."""
    if max(stored[:2]) <= SIDE[False]:
        return stored[:2]
    side = SIDE[has_gpu]
    if 2 * min(stored[:2]) < max(stored[:2]):  # A strip, which a square would crush.
        scale = min(1, side / math.sqrt(stored[0] * stored[1]))
        return max(1, round(stored[0] * scale)), max(1, round(stored[1] * scale))
    return min(side, stored[0]), min(side, stored[1])


def settings_for(seen: Observations, given: Keys) -> Keys:
    """`given`, and a choice for each setting that it leaves open and that depends on the case."""
    keys = given if given.keys() & NORMS else threat_for(seen.images).radii | given
    keys = method_settings(seen, keys)
    if keys["method"] == "abs":
        return SYNTHESIS | keys
    is_digit = are_two_valued(seen.images)
    own: Keys = {}
    if keys["method"] == "certified":
        are_many = len(seen.labels) >= MANY_IMAGES
        keys = {"model": LIPSCHITZ} | (CERTIFIED_ON_MANY if are_many else {}) | keys
        own = CERTIFIED
    keys = _model(seen, is_digit, keys) | _augmentation(seen, is_digit, keys) | keys
    keys = _optimization(seen, keys) | _evaluation(keys) | own | keys
    return keys | _l1_steps(seen, keys)


def method_settings(seen: Observations, given: Keys) -> Keys:
    """`given`, and a method with what goes with it, unless it names one."""
    if "method" in given:
        return given
    anatomy = seen.anatomy or Anatomy(may_gain_gates=given.get("batch_norm", True))
    names_gates = bool(given.keys() & {"gates", "gated_layers", "gating"})
    anatomy = replace(
        anatomy,
        must_gain_gates=anatomy.may_gain_gates and names_gates,
        is_generative=given.get("model") == SYNTHESIS["model"],
        is_lipschitz=anatomy.is_lipschitz or given.get("model") == LIPSCHITZ,
    )
    name, arguments = method_for(training_threat(given), seen.images.shape[1:], anatomy)
    return {"method": name, **arguments} | given


def training_threat(keys: Keys) -> ThreatModel:
    radii = {norm: keys[norm] for norm in NORMS if norm in keys} | keys.get("train_radii", {})
    scale, norms = keys.get("robustness", 1), keys.get("train_norms", NORMS)
    if "linf" in norms and scale * radii.get("linf", 0) > 1:
        raise InputError(f"A `robustness` of {scale:g} takes the linf radius beyond 1. Lower it.")
    return ThreatModel(**{norm: scale * radii[norm] for norm in radii if norm in norms})


def _model(seen: Observations, is_digit: bool, keys: Keys) -> Keys:
    height, width, channels = seen.images.shape[1:]
    if "model" in keys:
        return {}
    wants_backbone = keys.keys() & BACKBONE_KEYS
    if is_digit and min(height, width) >= SMALLEST_FOR_LENET and not wants_backbone:
        return {"model": "lenet"}
    is_small = height in SIDES_FOR_CONVNET and width in SIDES_FOR_CONVNET
    if channels == 1 and is_small and not wants_backbone:
        return {"model": "convnet"}
    stages = keys.get("stages", STAGES[seen.has_gpu])
    weights = _start(seen, stages, keys["method"])
    backbone = {"model": "resnet18", "stages": stages, "weights": weights}
    return backbone | ({"stem_stride": 2} if _are_small(seen) else {})


def _are_small(seen: Observations) -> bool:
    """At half the side, half the stride costs what a photo of the full side does."""
    height, width = seen.images.shape[1:3]
    return 4 * height * width <= SIDE[False] ** 2


def _start(seen: Observations, stages: int, method: str) -> str:
    height, width, channels = seen.images.shape[1:]
    if channels not in (1, 3):
        return "none"
    # The robust weights have seen no larger image, and would defend an undefended baseline.
    fits = stages <= ROBUST_STAGES and height * width <= ROBUST_PIXELS
    return ROBUST_WEIGHTS if fits and method != "vanilla" else "imagenet"


def _augmentation(seen: Observations, is_digit: bool, keys: Keys) -> Keys:
    may_mirror = not is_digit and "flip" not in keys
    return {
        "balance": are_unequal(seen.labels),
        "crop": 0 if is_digit else min(seen.images.shape[1:3]) // 8,
        "flip": may_mirror and mirroring_keeps_classes(seen.images, seen.sample_labels),
    }


def _optimization(seen: Observations, keys: Keys) -> Keys:
    is_large = are_large(training_threat(keys), seen.images.shape[1:])
    count = _training_images(seen, keys)
    batch_size = keys.get("batch_size", 32 if count < FEW_IMAGES else 64)
    steps = math.ceil(count / batch_size)
    epochs = min(max(STEPS // steps, FEWEST_EPOCHS), MOST_EPOCHS)
    if keys["balance"]:
        epochs = min(epochs, most_balanced_epochs(seen.labels))
    chosen = {"batch_size": batch_size, "epochs": epochs, "schedule": "one-cycle"}
    if keys["method"] not in ONE_GRADIENT:
        chosen["warmup_epochs"] = min(1.0, keys.get("epochs", epochs) / 3)
    if keys.get("optimizer") == "sgd":
        return chosen | SGD
    if is_large:
        return chosen | ADAM["digits"]
    decay = min(max(DECAY_AN_EPOCH / steps, ADAM["photos"]["weight_decay"]), MOST_DECAY)
    chosen |= ADAM["photos"] | {"weight_decay": round(decay, 2)}
    if seen.kernel_scale is not None:
        # Adam's steps have one size, so they would sweep smaller weights away.
        share = min(max(seen.kernel_scale / TUNED_KERNEL_SCALE, LOWEST_RATE_SHARE), 1)
        chosen["learning_rate"] = round(share * chosen["learning_rate"], 4)
    # On CIFAR-10, Muon is ahead of Adam from trained weights. It was not tried from nothing.
    start = keys.get("weights", "imagenet") if keys["model"] in BACKBONES else None
    if _are_small(seen) and start in (ROBUST_WEIGHTS, "imagenet"):
        return chosen | {"optimizer": "muon"}
    if start == ROBUST_WEIGHTS and keys.get("optimizer", "muon") == "muon":
        return chosen | FROM_ROBUST_WEIGHTS
    return chosen


def _training_images(seen: Observations, keys: Keys) -> int:
    return min(len(seen.labels), keys.get("train_examples", len(seen.labels)))


def _l1_steps(seen: Observations, keys: Keys) -> Keys:
    options = keys.get("method_options", {})
    if keys["method"] not in ONE_GRADIENT or options.keys() & {*DENSE_L1, "highest_spike"}:
        return {}
    steps = keys["epochs"] * math.ceil(_training_images(seen, keys) / keys["batch_size"])
    return {"method_options": DENSE_L1 | options} if steps > MOST_STEPS_FOR_SPARSE_L1 else {}


def _evaluation(keys: Keys) -> Keys:
    has_budget = "minutes" in keys or "epochs" not in keys
    validated = int(VALIDATED_PER_MINUTE * keys.get("minutes", MINUTES))
    return {
        "validation_examples": min(max(validated, FEWEST_VALIDATED), MOST_VALIDATED),
        "suite": "standard",
        "examples": MOST_EXAMPLES if has_budget else EXAMPLES,
        "minutes": MINUTES if has_budget else None,
    }
