"""Signs that a figure is too high, in plain words (after Athalye, Carlini and Wagner, 2018)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from keras import ops

from gbn_core.errors import InputError, brief
from gbn_core.output_type import are_alike
from gbn_core.source import in_batches
from gbn_keras.attacks import ShrinkingPGD
from gbn_keras.attacks.gradient import gradient_at
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation.identity import short_name
from gbn_keras.evaluation.report import AttackResult, CleanResult
from gbn_keras.evaluation.state import Evaluation
from gbn_keras.evaluation.suites import ONE_STEP
from gbn_keras.gradients import (
    Exact,
    Gradient,
    SkipPreprocessing,
    SoftenedActivations,
    StraightThrough,
)
from gbn_keras.layers.routing import routing

STABILITY_EXAMPLES, MOST_GRADIENTS = 32, 1024
PROBED_EXAMPLES, NOTABLE_SHARE = 64, 0.05
NEARLY_ALL, FEWEST_OF_OTHER_CLASSES, FEWEST_OF_ONE_ANSWER = 0.9, 3, 4
MASKING = "This is a sign of gradient masking: stronger attacks may lower the figures further."


def _is_notable(count: int, examples: int) -> bool:
    """More than the luck of another random start explains."""
    return count >= max(3, math.ceil(0.02 * examples))


@dataclass(frozen=True)
class Masking:
    """The signs of gradient masking that a model shows before it is attacked.

    Attributes:
        has_flat_gradient: Whether its exact gradient fails on a notable share of the images.
    """

    has_flat_gradient: bool = False
    warnings: tuple[str, ...] = ()


def instability(classifier: Classifier, images: np.ndarray) -> str | None:
    """`"random"`, `"batch"` if an image's output depends on its neighbours, or None."""
    images = np.resize(images, (STABILITY_EXAMPLES, images.shape[1]))
    first, *others = (classifier.outputs(images) for _ in range(3))
    if not all(are_alike(first, other) for other in others):
        return "random"
    among_others = classifier.outputs(np.concatenate([classifier.probes[:1], images]))[1:]
    return None if are_alike(first, among_others) else "batch"


def clean_warnings(clean: CleanResult, num_classes: int, is_just_trained: bool) -> list[str]:
    warnings = []
    if _is_near_chance(clean.accuracy, num_classes):
        advice = (
            "Training has not taught the model much: train for longer or at smaller radii, and "
            "check the labels."
            if is_just_trained
            else "The input scale may be wrong: images are given in [0, 1], so for a model that "
            "expects 0 to 255 or standardised pixels, give gbn.wrap its `scale`, `mean` and `std` "
            "(--scale, --mean, --std). Check the order of the classes too."
        )
        warnings.append(f"Clean accuracy is {clean.accuracy:.0%}, near chance. {advice}")
    return warnings + one_class_warnings(clean)


def one_class_warnings(clean: CleanResult) -> list[str]:
    """Looks at the other classes' images, since a good model also names a common class often."""
    answers, counts = np.unique(clean.predicted, return_counts=True)
    favourite = answers[counts.argmax()]
    of_others = clean.predicted[clean.classified_labels != favourite] == favourite
    is_constant = len(answers) == 1 and counts.sum() >= FEWEST_OF_ONE_ANSWER
    if favourite < 0 or len(of_others) < (1 if is_constant else FEWEST_OF_OTHER_CLASSES):
        return []
    if min(of_others.mean(), counts.max() / counts.sum()) < NEARLY_ALL:
        return []
    return [
        f"The model names one class for nearly everything: class {favourite} for {counts.max()} "
        f"of {counts.sum()} images, and for {of_others.sum()} of the {len(of_others)} of other "
        "classes. An answer that never changes looks robust, and is of no use: its balanced "
        f"clean accuracy is {clean.balanced:.0%}."
    ]


def instability_warnings(instability: str | None) -> list[str]:
    if instability == "random":
        return [
            "The model is random: the same image gives different outputs. An attacker who may try "
            "again, or who averages more passes, does better."
        ]
    if instability == "batch":
        return [
            "An image's output depends on the others in its batch, as when batch normalization "
            "is called with training=True. The figures hold for these batches only."
        ]
    return []


def surrogate_warnings(surrogate: Classifier, evaluation: Evaluation) -> list[str]:
    rows = np.arange(min(PROBED_EXAMPLES, len(evaluation.labels)))
    share = (surrogate.decisions(evaluation.images[rows]) == evaluation.labels[rows]).mean()
    if not _is_near_chance(share, surrogate.num_classes):
        return []
    return [
        f"The surrogate is right on {share:.0%} of the first images, near chance. "
        "Check its input scale."
    ]


def _is_near_chance(accuracy: float, classes: int) -> bool:
    return accuracy <= min(2 / classes, 1 / classes + 0.1)


def absent_classes(labels: np.ndarray, num_classes: int) -> tuple[list[str], list[str]]:
    """Warnings and notes. A note if chance explains it, or mixed images cover most classes."""
    present = len(np.unique(labels))
    if present == num_classes:
        return [], []
    absent = np.setdiff1d(np.arange(num_classes), labels).tolist()
    listing = ", ".join(map(str, absent[:10])) + (" and others" if len(absent) > 10 else "")
    said = (
        f"The images cover {present} of the model's {num_classes} classes, so the figures say "
        f"nothing of class {listing}."
    )
    log_chance = math.log(math.comb(num_classes, present)) + len(labels) * math.log(
        present / num_classes
    )
    is_sorted = len(np.flatnonzero(np.diff(labels))) < present
    if log_chance > math.log(0.01) or not (is_sorted or 2 * present <= num_classes):
        return [], [said]
    return [said], []


def source_model_warnings(
    classifier: Classifier, source: Classifier, images: np.ndarray
) -> list[str]:
    """Compares logits, since any two good models agree on the labels of clean images."""
    images = images[:PROBED_EXAMPLES]
    noisy = 0.7 * images + 0.3 * np.resize(classifier.probes, images.shape)
    # From the top, and only as far down as a probability can tell.
    own, other = (
        np.maximum(logits - logits.max(1, keepdims=True), -60)
        for logits in (
            each.predict_logits(np.concatenate([images, noisy])) for each in (classifier, source)
        )
    )
    gap = (
        np.abs(own - other).mean() / max(np.abs(own).mean(), 1e-30)
        if own.shape == other.shape
        else 1
    )
    if gap > 0.1:
        raise InputError(
            f"`twin` is another model: its logits differ by {gap:.0%}. Give the Keras model "
            "that this one was exported from."
        )
    if gap < 1e-3:
        return []
    return [
        f"The source model's logits differ from the model's by {gap:.1%}, so its examples carry "
        "over only in part, and the figures are too high."
    ]


def masking_of(evaluation: Evaluation, white_box: Classifier) -> Masking:
    rows = np.flatnonzero(evaluation.is_correct)[:MOST_GRADIENTS]
    if not white_box.is_differentiable or not len(rows):
        return Masking()
    name = "model" if white_box is evaluation.classifier else short_name(white_box)
    counts = evaluation.record.fact(
        f"gradients of {name} on {len(rows)}", lambda: _flat_gradients(evaluation, white_box, rows)
    )
    probed = rows[:PROBED_EXAMPLES]
    survivors = evaluation.record.fact(
        f"unbounded on {name} on {len(probed)}",
        lambda: _unbounded_survivors(evaluation, white_box, probed),
    )
    warnings = []
    if any(counts.values()):
        seen = ", ".join(f"{kind} on {count}" for kind, count in counts.items() if count)
        warnings.append(
            f"Gradients vanish: of {len(rows)} correctly classified images, the gradient is "
            f"{seen}. {MASKING}"
        )
    if survivors:
        warnings.append(
            f"An unbounded attack leaves survivors: {survivors} of {len(probed)} images stay "
            f"correct although the attack may change every pixel freely. {MASKING}"
        )
    is_flat = max(sum(counts.values()) / len(rows), survivors / len(probed)) > NOTABLE_SHARE
    return Masking(is_flat, tuple(warnings))


def gradient_failure(
    evaluation: Evaluation, white_box: Classifier, gradient: Gradient
) -> str | None:
    """Takes a gradient that changes the backward pass once, and says why that failed, if it did."""
    if not isinstance(gradient, SoftenedActivations | StraightThrough | SkipPreprocessing):
        return None
    try:
        gradient_at(white_box, gradient, evaluation.images[:1], evaluation.labels[:1])
    except MemoryError:
        raise
    except Exception as error:  # It guesses at a user's graph, which can fail in any way.
        return brief(error)
    return None


def share_without_gradient(
    evaluation: Evaluation, white_box: Classifier, gradients: Iterable[Gradient], among: np.ndarray
) -> float:
    """Of the first images of a mask, those on which every one of `gradients` is zero or NaN."""
    rows = probed = np.flatnonzero(among)[:PROBED_EXAMPLES]
    for gradient in gradients:
        if len(rows):
            rows = rows[~(_peaks(evaluation, white_box, gradient, rows) > 0)]
    return len(rows) / max(len(probed), 1)


def _peaks(
    evaluation: Evaluation, classifier: Classifier, gradient: Gradient, rows: np.ndarray
) -> np.ndarray:
    def peak(batch: np.ndarray) -> np.ndarray:
        images, labels = evaluation.images[batch], evaluation.labels[batch]
        return np.abs(gradient_at(classifier, gradient, images, labels).gradient).max(1)

    return in_batches(peak, classifier.batch_size, rows)


def _flat_gradients(
    evaluation: Evaluation, classifier: Classifier, rows: np.ndarray
) -> dict[str, int]:
    peaks = _peaks(evaluation, classifier, Exact(), rows)
    return {
        "zero": int((peaks == 0).sum()),
        "below 1e-8": int(((peaks > 0) & (peaks < 1e-8)).sum()),
        "not a number": int((~np.isfinite(peaks)).sum()),
    }


def _unbounded_survivors(evaluation: Evaluation, classifier: Classifier, rows: np.ndarray) -> int:
    attack = ShrinkingPGD("linf", 1.0, steps=50, start="noise", step_size=0.15, restarts=2)
    classifier = classifier.replace(is_eight_bit=False)
    found = attack.run(classifier, evaluation.images[rows], evaluation.labels[rows]).images
    return int((classifier.decisions(found) == evaluation.labels[rows]).sum())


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

    found_by: dict[str, list[str]] = {}
    for norm in dict.fromkeys(row.norm for row in rows):
        named = {
            access: [row.name for row in rows if (row.norm, row.access) == (norm, access)]
            for access in ("white-box", "black-box", "gate-aware")
        }
        single = [name for name in named["white-box"] if name in (ONE_STEP, "fgsm")]
        iterative = [name for name in named["white-box"] if name not in single]
        contests = {
            "Black-box beats white-box: attacks without gradients broke {} that gradient attacks "
            "had not.": (named["black-box"], named["white-box"] + named["gate-aware"]),
            "One step beats many: a single gradient step broke {} that an iterative attack had "
            "not.": (single, iterative),
            "Gate-aware attacks beat generic ones: they broke {} that the generic attacks before "
            "them had not, so the gates hide weaknesses.": (
                named["gate-aware"],
                named["white-box"],
            ),
        }
        for message, sides in contests.items():
            if _is_notable(count := beyond(norm, *sides), examples):
                found_by.setdefault(message, []).append(f"{count} images in {norm}")
    return [f"{message.format(', '.join(found))} {MASKING}" for message, found in found_by.items()]


def mean_routing(classifier: Classifier, batches: Iterable[np.ndarray]) -> list[list[float]]:
    """Each gate's probabilities, averaged over the images."""

    def probabilities(points: Tensor) -> Tensor:
        with routing() as seen:
            classifier.logits(points)
        gates = [gate for gate in seen.gate_logits if gate.shape[-1] > 1]
        margins = [[(0, 0), (0, classifier.num_domains - gate.shape[-1])] for gate in gates]
        return ops.concatenate(list(map(ops.pad, map(ops.softmax, gates), margins)), axis=1)

    means = np.concatenate(
        [classifier.in_batches("routing", probabilities, e) for e in batches]
    ).mean(0)
    return np.nan_to_num(means).reshape(-1, classifier.num_domains).astype(float).round(4).tolist()
