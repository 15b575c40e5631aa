"""Runs `pyautoattack`, the reference AutoAttack, on a Keras classifier's PyTorch twin."""

import logging

import numpy as np
import torch
from pyautoattack import AutoAttack

from benchmarks.torch_twin import channels_first

_NORM_NAMES = {"l1": "L1", "l2": "L2", "linf": "Linf"}


def survivors(
    twin: torch.nn.Module,
    images: np.ndarray,
    labels: np.ndarray,
    norm: str,
    radius: float,
    seed: int = 0,
    only: str | None = None,
    device: str = "cpu",
) -> np.ndarray:
    """Which images survive the standard version, or `only` one of its four attacks."""
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    peer = AutoAttack(
        twin, norm=_NORM_NAMES[norm], eps=radius, seed=seed, version="standard", device=device
    )
    if only:
        peer.attacks_to_run = [only]
    classes = torch.from_numpy(labels.astype("int64"))
    found, _ = peer.run_standard_evaluation(channels_first(images), classes)
    return (twin(found.to(device)).argmax(1).cpu() == classes).numpy()
