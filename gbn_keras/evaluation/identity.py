"""Keeps a record to one model and one sequence of images."""

import hashlib
import json
from typing import Any

import numpy as np

from gbn_core.errors import InputError
from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.record import Record

COMPARED_IMAGES, COMPARED_OUTPUTS, RANDOM_PASSES = 8, 32, 16


def short_name(victim: Classifier) -> str:
    """Tells one twin or surrogate from another."""
    outputs = np.array2string(
        victim.real_outputs(victim.probes[:2])[:, :COMPARED_OUTPUTS], precision=3
    )
    described = f"{victim.real.source.digest()}{outputs}"
    return hashlib.sha256(f"{described}{victim.real.convention}".encode()).hexdigest()[:16]


def claim(
    record: Record, judge: Classifier, images: Images, labels: np.ndarray, is_random: bool
) -> None:
    """Enters the model and the images, or refuses a record that has others."""
    digests = [
        # At 16 bits, x / 255 and x * (1 / 255) are the same pixel.
        hashlib.sha256(
            f"{images.shape}{label}".encode() + np.rint(image * 65535).astype("<u2").tobytes()
        ).hexdigest()[:24]
        for rows in images.chunks()
        for image, label in zip(images[rows], labels[rows].tolist(), strict=True)
    ]
    for row, (stored, given) in enumerate(zip(record.image_digests(), digests, strict=False)):
        if stored != given:
            raise InputError(
                f"{record.name} is of other data: image {row} or its label differs. Give the same "
                "images in the same order, with any new ones after them, or choose another folder."
            )
    model = _description(judge, images[:COMPARED_IMAGES], is_random)
    if record.header is None:
        record.begin(model)
    elif difference := _difference(record.header.get("model", {}), model):
        raise InputError(f"{record.name} is of another model: {difference}. Choose another folder.")
    record.add_images(digests)


def _description(judge: Classifier, images: np.ndarray, is_random: bool) -> dict[str, Any]:
    convention = judge.real.summary()
    del convention["guessed"], convention["output"]
    points = np.concatenate([judge.probes[:6], images])
    passes = [judge.real_outputs(points) for _ in range(RANDOM_PASSES if is_random else 1)]
    logits = np.nan_to_num(
        [judge.real.reading.logits(each)[:, :COMPARED_OUTPUTS] for each in passes]
    )
    if judge.real.reading.returns == "probabilities":
        # Nearer to 0 or 1, a probability that rounds differently would move its logarithm far.
        logits = logits.clip(-60 if judge.real.reading.sums_to_one else -8, 8)
    return {
        "weights": judge.real.source.digest(),
        "convention": json.loads(json.dumps(convention)),
        "logits": logits.mean(0).tolist(),
        "spread": float(logits.std(0).max()),
    }


def _difference(stored: dict[str, Any], given: dict[str, Any]) -> str | None:
    if stored.get("weights") != given["weights"]:
        return "its weights differ"
    if stored.get("convention") != given["convention"]:
        return "it is called with another convention"
    count = min(len(stored.get("logits", ())), len(given["logits"]))
    before, now = (np.array(each.get("logits", ())[:count]) for each in (stored, given))
    # Another CPU rounds differently, and a random model's means lie a few errors apart.
    tolerance = 3e-4 * np.abs(now).max(initial=0) + 2 * max(
        stored.get("spread", 0), given["spread"]
    )
    is_same = count and before.shape == now.shape and np.allclose(before, now, 0, tolerance)
    return None if is_same else "its outputs differ"
