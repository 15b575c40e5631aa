"""Which radii suit a set of images, and which radii are too large for one attack step."""

import math

import numpy as np

from gbn_core.source import Shape
from gbn_keras.threat import ThreatModel

DIGIT_THREAT, DIGIT_VALUES = ThreatModel(l1=10, l2=2, linf=0.3), 28 * 28
# MNIST has 6% of its values in the middle, and a median ink of 0.89; Fashion-MNIST 27% and 0.69.
MOST_IN_THE_MIDDLE, LEAST_INK = 0.15, 0.78
# One-step training holds at CIFAR-10's 8/255, and leaves nothing at MNIST's radii.
LARGEST_FOR_ONE_STEP = 10 / 255


def are_two_valued(images: np.ndarray) -> bool:
    """Whether images in [0, 1] are nearly black and white, as digits and glyphs are."""
    if np.ptp(images, axis=-1).mean() > 0.01:
        return False
    grey = images.mean(axis=-1).reshape(len(images), -1)
    contrast = np.abs(grey - np.median(grey, axis=1, keepdims=True).round())
    ink = contrast[contrast > 0.1]
    is_middle = np.abs(grey - 0.5) < 0.3
    # A faint object on black has few values in the middle too, but they are its whole ink.
    return bool(ink.size and is_middle.mean() < MOST_IN_THE_MIDDLE and np.median(ink) > LEAST_INK)


def threat_for(images: np.ndarray) -> ThreatModel:
    """MNIST's radii for two-valued images, which noise of 0.3 leaves legible; else a photo's."""
    if not are_two_valued(images):
        return ThreatModel.for_images(images.shape[1:])
    share, radii = min(math.prod(images.shape[1:3]) / DIGIT_VALUES, 1), DIGIT_THREAT.radii
    return ThreatModel(radii["l1"] * share, radii["l2"] * math.sqrt(share), radii["linf"])


def are_large(threat: ThreatModel | None, image_shape: Shape | None) -> bool:
    """Whether the radii are like a digit's, where one attack step is not enough to train on.

    Without a threat, small grey images stand for digits. Images of open size are photos, unless
    the linf radius says otherwise.
    """
    sides = [side for side in image_shape or () if side is not None]
    is_known = bool(sides) and len(sides) == len(image_shape or ())
    if threat is None:
        return is_known and math.prod(sides) < 64 * 64 and sides[2:] in ([], [1])
    if not is_known:
        return (threat.linf or 0) > LARGEST_FOR_ONE_STEP
    largest = ThreatModel.for_images((math.prod(sides), 1, 1), LARGEST_FOR_ONE_STEP).radii
    return any(radius > largest[norm] for norm, radius in threat.radii.items())
