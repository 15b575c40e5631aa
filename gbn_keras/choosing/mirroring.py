"""Whether mirroring an image keeps its class.

Mirroring needlessly left off costs a point or so, and wrongly left on it merges two classes. So
the images must show both that no class faces one way, and that any two differ in something else.
"""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import stats

SIDE, PATCH, FILTERS = 32, 5, 64
FEWEST_IN_A_CLASS = 12
# A class faces one way if this share of its images can be told from their mirror images.
FACING = 0.75
# In standard errors, by which two classes must differ.
APART = 2.5


def mirroring_keeps_classes(images: np.ndarray, labels: np.ndarray) -> bool:
    """From a sample of images in [0, 1], with up to a few hundred of each class."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if sizes.min() < FEWEST_IN_A_CLASS or len(sizes) < 2:
        return False
    seen, mirrored = _features(images), _features(images[:, :, ::-1])
    targets = np.eye(len(sizes))[labels]
    even = seen + mirrored
    for column, scores in enumerate(_held_out_scores(seen - mirrored, targets).T):
        own = scores[labels == column] > 0
        if own.mean() > FACING and stats.binomtest(int(own.sum()), len(own)).pvalue < 0.01:
            return False
    scores = _held_out_scores(even - even.mean(axis=0), targets - targets.mean(axis=0))
    rows = [np.flatnonzero(labels == label) for label in range(len(sizes))]
    return all(
        stats.ranksums(*(scores[rows[c], a] - scores[rows[c], b] for c in (a, b))).statistic > APART
        for a, b in itertools.combinations(range(len(sizes)), 2)
    )


def _features(images: np.ndarray) -> np.ndarray:
    """A coarse picture, and each of some random filters' mean and highest answer anywhere in it."""
    random = np.random.default_rng(0)
    filters = random.standard_normal((PATCH * PATCH * images.shape[-1], FILTERS), "float32")
    filters -= filters.mean(axis=0)
    parts = []
    for chunk in np.array_split(images, -(-len(images) // 128)):
        windows = sliding_window_view(_resampled(chunk, SIDE), (PATCH, PATCH), axis=(1, 2))
        answers = np.maximum(windows.reshape(len(chunk), -1, len(filters)) @ filters, 0)
        coarse = _resampled(chunk.mean(axis=-1, keepdims=True), 8).reshape(len(chunk), -1)
        parts.append(np.concatenate([coarse, answers.mean(axis=1), answers.max(axis=1)], axis=1))
    return np.concatenate(parts).astype("float64")


def _resampled(images: np.ndarray, side: int) -> np.ndarray:
    """By each new pixel's overlap with the old ones, which treats left and right alike."""

    def overlaps(size: int) -> np.ndarray:
        edges, old = np.linspace(0, size, side + 1)[:, None], np.arange(size)
        shared = np.minimum(edges[1:], old + 1) - np.maximum(edges[:-1], old)
        return (shared.clip(0) * side / size).astype("float32")

    down, across = map(overlaps, images.shape[1:3])
    return np.einsum("ah,bw,nhwc->nabc", down, across, images, optimize=True)


def _held_out_scores(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Ridge regression's prediction for each row from all the others."""
    features = features / (np.sqrt(np.square(features).mean(axis=0)) + 1e-4)
    penalty = 0.1 * features.shape[1] * np.eye(features.shape[1])
    solved = np.linalg.solve(features.T @ features + penalty, features.T)
    leverage = np.einsum("nf,fn->n", features, solved)[:, None]
    return (features @ (solved @ targets) - leverage * targets) / (1 - leverage)
