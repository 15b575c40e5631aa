"""Signs that a figure is too high, in plain words (after Athalye, Carlini and Wagner, 2018)."""

import math

import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.attacks import PGD, losses
from gbn_keras.attacks.victim import Victim
from gbn_keras.backend import Tensor
from gbn_keras.calling.working_copy import are_alike
from gbn_keras.evaluation.report import AttackResult
from gbn_keras.evaluation.suites import ONE_STEP
from gbn_keras.layers.routing import routing

PROBED_EXAMPLES = 64
MASKING = "This is a sign of gradient masking: stronger attacks may lower the figures further."


def _is_notable(count: int, examples: int) -> bool:
    """More than the luck of another random start explains."""
    return count >= max(3, math.ceil(0.02 * examples))


def model_warnings(victim: Victim, images: np.ndarray, clean: float) -> list[str]:
    warnings = []
    if clean <= min(2 / victim.num_classes, 1 / victim.num_classes + 0.1):
        warnings.append(
            f"Clean accuracy is {clean:.0%}, near chance. The input scale may be wrong: images are "
            "given in [0, 1], so for a model that expects 0 to 255 or standardised pixels, give "
            "gbn.wrap its `scale`, `mean` and `std` (--scale, --mean, --std). Check the "
            "order of the classes too."
        )
    images = np.resize(images, (PROBED_EXAMPLES, images.shape[1]))
    first, *others = (victim.real_outputs(images) for _ in range(3))
    if not all(are_alike(first, other) for other in others):
        warnings.append(
            "The model is random: the same image gives different outputs. One pass cannot judge "
            "it, and attacks that average over its randomness may lower the figures."
        )
    elif not are_alike(first, victim.real_outputs(np.concatenate([victim.probes[:1], images]))[1:]):
        warnings.append(
            "An image's output depends on the others in its batch, as when batch normalization "
            "is called with training=True. The figures hold for these batches only."
        )
    return warnings


def absent_classes(
    labels: np.ndarray, num_classes: int, is_strict: bool = False
) -> tuple[list[str], list[str]]:
    """Warnings and notes. It is a note where so few images would lack that many by chance.

    Unless `is_strict`, it is also a note where shuffled images cover most of the classes.
    """
    present = len(np.unique(labels))
    if present == num_classes:
        return [], []
    absent = np.setdiff1d(np.arange(num_classes), labels).tolist()
    listing = ", ".join(map(str, absent[:10])) + (", ..." if len(absent) > 10 else "")
    said = (
        f"The images cover {present} of the model's {num_classes} classes, so the figures say "
        f"nothing of class {listing}."
    )
    log_chance = math.log(math.comb(num_classes, present)) + len(labels) * math.log(
        present / num_classes
    )
    is_sorted = len(np.flatnonzero(np.diff(labels))) < present
    if log_chance > math.log(0.01) or not (is_strict or is_sorted or 2 * present <= num_classes):
        return [], [said]
    return [f"{said} If the test set is sorted by class, shuffle it or attack all of it."], []


def twin_warnings(judge: Victim, twin: Victim, images: np.ndarray) -> list[str]:
    """Compares logits, since any two good models agree on the labels of clean images."""
    images = images[:PROBED_EXAMPLES]
    noisy = 0.7 * images + 0.3 * np.resize(judge.probes, images.shape)
    # From the top, and only as far down as a probability can tell.
    own, other = (
        np.maximum(logits - logits.max(1, keepdims=True), -60)
        for logits in (
            each.predict_logits(np.concatenate([images, noisy])) for each in (judge, twin)
        )
    )
    gap = (
        np.abs(own - other).mean() / max(np.abs(own).mean(), 1e-30)
        if own.shape == other.shape
        else 1
    )
    if gap > 0.1:
        raise InputError(
            f"The twin is another model: its logits differ by {gap:.0%}. Give the Keras model "
            "that this one was exported from."
        )
    if gap < 1e-3:
        return []
    return [
        f"The twin's logits differ from the model's by {gap:.1%}, so its examples carry over only "
        "in part, and the figures are too high."
    ]


def gradient_warnings(victim: Victim, images: np.ndarray, labels: np.ndarray) -> list[str]:
    """For correctly classified images."""

    def peak_gradient(points: Tensor, labels: Tensor) -> Tensor:
        gradient, _ = backend.input_gradient(
            lambda at: (losses.log_odds(victim.logits(at), labels), ()), points
        )
        is_finite = ops.all(ops.isfinite(gradient), axis=1)
        return ops.where(is_finite, ops.max(ops.abs(gradient), axis=1), np.nan)

    warnings = []
    peaks = victim.in_batches("peak gradient", peak_gradient, images, labels)
    counts = {
        "zero": (peaks == 0).sum(),
        "below 1e-8": ((peaks > 0) & (peaks < 1e-8)).sum(),
        "not a number": np.isnan(peaks).sum(),
    }
    if any(counts.values()):
        seen = ", ".join(f"{kind} on {count}" for kind, count in counts.items() if count)
        warnings.append(
            f"Gradients vanish: of {len(images)} correctly classified images, the gradient is "
            f"{seen}. {MASKING}"
        )
    images, labels = images[:PROBED_EXAMPLES], labels[:PROBED_EXAMPLES]
    unbounded = PGD("linf", 1.0, steps=50, step_size=0.1, restarts=2, early_stop=True)
    found = unbounded.run(victim, images, labels, lambda share: None).images
    if standing := int((victim.decisions(found) == labels).sum()):
        warnings.append(
            f"An unbounded attack leaves survivors: {standing} of {len(images)} images stay "
            f"correct although PGD may change every pixel freely. {MASKING}"
        )
    return warnings


def ranking_warnings(
    rows: list[AttackResult], broken: dict[tuple[str, str], np.ndarray], examples: int
) -> list[str]:
    """Compares kinds of attack. `broken` marks the images that each (norm, name) broke."""

    def beyond(norm: str, winners: list[str], losers: list[str]) -> int:
        if not winners or not losers:
            return 0
        won, lost = (
            np.any([broken[norm, name] for name in names], axis=0) for names in (winners, losers)
        )
        return int((won & ~lost).sum())

    findings: dict[str, list[str]] = {}
    for norm in dict.fromkeys(row.norm for row in rows):
        named = {
            access: [row.name for row in rows if (row.norm, row.access) == (norm, access)]
            for access in ("white-box", "black-box", "gate-aware")
        }
        single = [name for name in named["white-box"] if name in (ONE_STEP, "fgsm")]
        iterative = [name for name in named["white-box"] if name not in single]
        contests = {
            "Black-box beats white-box: attacks without gradients broke {} that gradient attacks "
            "had left standing.": (named["black-box"], named["white-box"] + named["gate-aware"]),
            "One step beats many: a single gradient step broke {} that an iterative attack had "
            "left standing.": (single, iterative),
            "Gate-aware attacks beat generic ones: they broke {} that the generic attacks before "
            "them had left standing, so the gates hide weaknesses.": (
                named["gate-aware"],
                named["white-box"],
            ),
        }
        for message, sides in contests.items():
            if _is_notable(count := beyond(norm, *sides), examples):
                findings.setdefault(message, []).append(f"{count} images in {norm}")
    return [f"{message.format(', '.join(found))} {MASKING}" for message, found in findings.items()]


def mean_routing(victim: Victim, images: np.ndarray) -> list[list[float]]:
    """Each gate's probabilities, averaged over the images."""

    def probabilities(points: Tensor) -> Tensor:
        with routing() as seen:
            victim.logits(points)
        gates = [gate for gate in seen.gate_logits if gate.shape[-1] > 1]
        margins = [[(0, 0), (0, victim.num_domains - gate.shape[-1])] for gate in gates]
        return ops.concatenate(list(map(ops.pad, map(ops.softmax, gates), margins)), axis=1)

    means = victim.in_batches("routing", probabilities, images).mean(0)
    return np.nan_to_num(means).reshape(-1, victim.num_domains).astype(float).round(4).tolist()
