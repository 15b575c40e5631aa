"""Checks that an export computes what Keras does."""

from collections.abc import Callable, Sequence

import numpy as np

from gbn_core.certified import exported_certifier
from gbn_core.errors import InputError
from gbn_core.predictor import Predictor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.certificates.proof import Proof

TOLERANCE = 1e-4
_CHECKED_IMAGES = 6


def probe_images(shape: Sequence[int]) -> np.ndarray:
    """Noise of varied contrast and sparsity, so that the gates take several branches."""
    random = np.random.default_rng(0)
    count = 2 * _CHECKED_IMAGES
    contrast = np.linspace(0.1, 1, count).reshape(-1, 1, 1, 1)
    density = random.permutation(contrast)
    is_lit = random.random((count, *shape[:2], 1)) < density
    return (random.random((count, *shape)) * contrast * is_lit).astype(np.float32)


def furthest_from_ties(gate_logits: Sequence[np.ndarray], count: int) -> np.ndarray:
    """The indices of the probes to check.

    Where a hard gate is nearly tied, rounding alone picks the branch, and two correct programs may
    differ by any amount.
    """
    margins = np.full(count, np.inf)
    for logits in gate_logits:
        if len(logits) == count and logits.shape[1] > 1:
            second, first = np.sort(logits, axis=1)[:, -2:].T
            margins = np.minimum(margins, (first - second) / np.maximum(1, np.abs(first)))
    return np.argsort(margins, kind="stable")[-_CHECKED_IMAGES:]


def agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    return _difference(actual, expected) <= TOLERANCE


def _difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """Absolute for logits up to 1 in size, and relative to the largest logit above that."""
    if actual.shape != expected.shape:
        return np.inf
    return float(np.abs(actual - expected).max() / max(1, np.abs(expected).max()))


def require_agreement(
    predict: Callable[[np.ndarray], np.ndarray],
    classifier: Classifier,
    images: np.ndarray,
    logits: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Runs the images as one batch, and then in two smaller ones.

    Args:
        logits: From the graph that was exported. They show what a saturated softmax would hide.
        outputs: From the model itself, which the export's logits must give back.
    """
    for actual in (predict(images), np.concatenate([predict(images[:1]), predict(images[1:])])):
        # The logarithm of a probability near 0 or 1 is mostly rounding.
        gap = _difference(actual, logits) if classifier.has_exact_logits else 0.0
        if gap <= TOLERANCE:
            gap = _difference(np.asarray(classifier.own_outputs(actual)), outputs)
            # A softmax magnifies the rounding of large logits.
            is_squashed = classifier.has_exact_logits and classifier.output_type.returns != "logits"
            gap /= max(1, np.abs(logits).max()) if is_squashed else 1
        if not gap <= TOLERANCE:
            raise InputError(
                f"The export's logits differ from Keras's by {gap:.2g} "
                f"(the limit is {TOLERANCE:g}), so it was not kept. Look for a custom layer that "
                "is random, or that mixes the examples of a batch."
            )


def require_same_radii(export: Predictor, proof: Proof, images: np.ndarray) -> None:
    expected = proof.radii(images, export.outputs(images))
    if not (
        np.abs(exported_certifier(export)(images) - expected) <= TOLERANCE * expected.max(0)
    ).all():
        raise InputError("The export's certified radii differ from Keras's, so it was not kept.")
