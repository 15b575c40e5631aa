"""Checks that an export computes what Keras does."""

from collections.abc import Sequence

import numpy as np

from export.commands import UsageError
from export.runner import Predict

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


def are_probabilities(outputs: np.ndarray) -> bool:
    return bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-4))


def agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    return _difference(actual, expected) <= TOLERANCE


def _difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """Absolute for logits up to 1 in size, and relative to the largest logit above that."""
    if actual.shape != expected.shape:
        return np.inf
    return float(np.abs(actual - expected).max() / max(1, np.abs(expected).max()))


def require_agreement(predict: Predict, images: np.ndarray, expected: np.ndarray) -> None:
    """Runs the images as one batch, and then in two smaller ones."""
    for actual in (predict(images), np.concatenate([predict(images[:1]), predict(images[1:])])):
        if not agree(actual, expected):
            raise UsageError(
                f"The export's logits differ from Keras's by {_difference(actual, expected):.2g} "
                f"(the limit is {TOLERANCE:g}), so it was not kept. Look for a custom layer that "
                "is random, or that mixes the examples of a batch."
            )
