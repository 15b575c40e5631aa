"""Accuracy in which every class counts alike, however many images it has."""

import numpy as np

FEW_IMAGES = 20


def balanced_mean(counts_as_right: np.ndarray, labels: np.ndarray) -> float:
    """The mean over the classes that have images."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return float((np.bincount(classes, counts_as_right) / sizes).mean())


def balance_caveat(labels: np.ndarray, all_labels: np.ndarray) -> str:
    """Why a balanced figure on `labels`, a part of `all_labels`, says little; or nothing."""
    sizes, classes = np.unique(labels, return_counts=True)[1], len(np.unique(all_labels))
    caveats = []
    if len(sizes) < classes:
        caveats.append(f"These images cover only {len(sizes)} of the {classes} classes.")
    if (fewest := sizes.min()) < FEW_IMAGES:
        caveats.append(
            f"The rarest class has only {fewest} of these images, so one image can move a "
            f"balanced figure by {100 / (fewest * len(sizes)):.1f} points."
        )
    return " ".join(caveats)
