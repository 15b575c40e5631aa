"""Sensitivity to single frequencies (the paper's Figure 7, after Yin et al., 2019)."""

from typing import Any

import keras
import numpy as np

from gbn_core.errors import InputError
from gbn_keras.analysis.guard import guarded
from gbn_keras.analysis.probe import Probe

MOST_FREQUENCIES = 33  # along each axis


@guarded
def fourier_sensitivity(
    classifier: keras.Model, x: Any, y: Any, *, amplitude: float = 0.18, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The error rate when a plane wave is added to the images and the sum is clipped to [0, 1].

    Args:
        amplitude: The wave's height. Each image and channel gets a random sign. The default has an
            l2 norm of 4 in a 32x32 channel.

    Returns:
        The vertical frequencies, the horizontal ones, and the error rate for each pair.
        Frequencies are in cycles per image, with 0 in the middle, and at most 33 along an axis.
    """
    if not 0 < amplitude < np.inf:
        raise InputError(f"`amplitude` must be a positive number; got {amplitude}.")
    probe = Probe(classifier, x, y)
    if len(probe.classifier.image_shape) != 3:
        raise InputError(
            f"Waves need (height, width, channels); got {probe.classifier.image_shape}."
        )
    images = probe.as_images(probe.images)
    count, height, width, channels = images.shape
    signs = np.random.default_rng(seed).choice([-1, 1], (count, 1, 1, channels))
    heights = (amplitude * signs).astype("float32")
    rows, columns = np.mgrid[:height, :width]
    down, across = _frequencies(height), _frequencies(width)

    errors = np.empty((len(down), len(across)))
    for row, column in np.ndindex(errors.shape):
        if (row, column) > (len(down) // 2, len(across) // 2):
            errors[row, column] = errors[-1 - row, -1 - column]  # the same wave
            continue
        wave = np.cos(2 * np.pi * (down[row] * rows / height + across[column] * columns / width))
        # A constant wave, or one that alternates, would have twice the others' energy.
        wave /= np.sqrt(2 * np.mean(wave**2))
        shaken = (images + heights * wave[..., None].astype("float32")).clip(0, 1)
        logits = probe.classifier.predict_logits(shaken.reshape(count, -1))
        is_right = (logits.argmax(1) == probe.labels) & np.isfinite(logits.max(1))
        errors[row, column] = 1 - is_right.mean()
    return down, across, errors


def _frequencies(size: int) -> np.ndarray:
    stride = max(-(-(size // 2) // (MOST_FREQUENCIES // 2)), 1)
    highest = size // 2 // stride
    return stride * np.arange(-highest, highest + 1)
