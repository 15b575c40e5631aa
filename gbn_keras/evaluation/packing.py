"""An adversarial example as the bytes that the record keeps.

The low bits of a float32 change are noise, and do not compress. So a large image's example is kept
as a change in whole steps, if that is no larger and the model makes the same mistake on it. Any
other example is kept as it is. Both forms end in zlib's checksum, which shows damage.
"""

import zlib

import numpy as np

from gbn_keras.attacks import losses
from gbn_keras.attacks.check import distances, verdicts
from gbn_keras.attacks.eight_bit import LEVELS, snapped
from gbn_keras.calling.classifier import Classifier

MOST_VALUES_KEPT_EXACT = 2**15
# The steps in the largest change of a value. The first that keeps the mistake is taken.
RESOLUTIONS = (127, 2047)

# No zlib stream begins like these.
_IN_STEPS, _IN_LEVELS = b"S", b"L"
# It leaves the high bytes of small counts equal, whatever their sign.
_OFFSET = 128


def packed_examples(
    classifier: Classifier,
    norm: str,
    images: np.ndarray,
    labels: np.ndarray,
    found: np.ndarray,
    predicted: np.ndarray,
) -> list[bytes]:
    """`found` are verified examples of the flattened `images`, with the classes `predicted`."""
    if images.shape[1] <= MOST_VALUES_KEPT_EXACT:
        return list(map(_exact, found))
    if classifier.is_eight_bit:
        counts = np.rint(found * LEVELS) - np.rint(images * LEVELS)
        return [_IN_LEVELS + _compressed(1 / LEVELS, each) for each in counts]
    kept: dict[int, bytes] = {}
    lengths = distances(norm, found, images)
    for resolution in RESOLUTIONS:
        if not (rows := [row for row in range(len(found)) if row not in kept]):
            break
        packed = [_in_steps(norm, images[row], found[row], resolution) for row in rows]
        points = np.array(list(map(unpacked, packed, images[rows])))
        wins, classes = verdicts(
            classifier, norm, lengths[rows], images[rows], labels[rows], points
        )
        wins &= (classes == predicted[rows]) & _is_clear(classifier, points, labels[rows])
        kept |= {row: each for row, each, won in zip(rows, packed, wins, strict=True) if won}
    return [kept.get(row) or _exact(point) for row, point in enumerate(found)]


def unpacked(packed: bytes, image: np.ndarray) -> np.ndarray:
    if not packed.startswith((_IN_STEPS, _IN_LEVELS)):
        return np.frombuffer(zlib.decompress(packed), "<f4")
    content = zlib.decompress(packed[1:])
    [step], planes = np.frombuffer(content[:8], "<f8"), np.frombuffer(content[8:], "uint8")
    counts = planes.reshape(2, -1).T.copy().view("<i2")[:, 0] - _OFFSET
    if packed.startswith(_IN_LEVELS):
        return snapped(snapped(image) + step * counts)
    return _moved(image, step * counts)


def _exact(point: np.ndarray) -> bytes:
    return zlib.compress(point.astype("<f4").tobytes(), 1)


def _compressed(step: float, counts: np.ndarray) -> bytes:
    planes = (counts + _OFFSET).astype("<i2").view("uint8").reshape(-1, 2).T
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    return packer.compress(np.array(step, "<f8").tobytes() + planes.tobytes()) + packer.flush()


def _in_steps(norm: str, image: np.ndarray, point: np.ndarray, resolution: int) -> bytes:
    change = point.astype("float64") - image
    counts = np.rint(resolution * change / (np.abs(change).max() or 1))
    length, steps = distances(norm, np.array([change, counts]), np.zeros((2, 1)))
    return _IN_STEPS + _compressed((1 - 1e-9) * length / (steps or 1), counts)


def _moved(image: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Rounds toward the image, so that the result is no further from it than `change` is long."""
    point = (image + change).clip(0, 1).astype("float32")
    went_outward = np.abs(point.astype("float64") - image) > np.abs(change)
    return np.where(went_outward, np.nextafter(point, image), point)


def _is_clear(classifier: Classifier, points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether the mistake is as safe from rounding as that of an example that was made smaller."""
    logits = classifier.output_type.logits(classifier.outputs(points))
    return losses.leads(logits, labels) > losses.SAFE_LEAD / 10 * np.abs(logits).max(1)
