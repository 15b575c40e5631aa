"""Certified accuracy, from each image's radii."""

import numpy as np

from gbn_keras.calling.classifier import LEVEL_ROUNDING


def covers(certified: np.ndarray, radius: float) -> np.ndarray:
    """Whether each certified radius holds every example that would count at `radius`."""
    return certified > radius + LEVEL_ROUNDING


def certified_shares(certified: dict[str, np.ndarray], radii: dict[str, float]) -> dict[str, float]:
    """For each norm of `radii` and for their union. A wrong prediction must have the radius 0."""
    covered = {norm: covers(certified[norm], radius) for norm, radius in radii.items()}
    covered["union"] = np.all(list(covered.values()), axis=0)
    return {name: float(each.mean()) for name, each in covered.items()}
