"""Keeps a record to one model and one sequence of images, for Python and the commands alike."""

import hashlib
import json
from typing import Any

import numpy as np

from gbn_core.errors import InputError
from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.record import Record

COMPARED_IMAGES, COMPARED_OUTPUTS, RANDOM_PASSES = 8, 32, 16
COMPARED_EXAMPLES = 64


def short_name(classifier: Classifier) -> str:
    """Tells one source model or surrogate from another."""
    outputs = np.array2string(
        classifier.outputs(classifier.probes[:2])[:, :COMPARED_OUTPUTS], precision=3
    )
    described = f"{classifier.source.digest()}{outputs}{classifier.preprocessing}"
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def claim(
    record: Record,
    classifier: Classifier,
    images: Images,
    labels: np.ndarray,
    instability: str | None,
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
    model = _description(classifier, images[:COMPARED_IMAGES], instability == "random")
    if record.header is None:
        record.begin(model)
    elif difference := _difference(record.header.get("model", {}), model):
        raise InputError(f"{record.name} is of another model: {difference}. Choose another folder.")
    elif instability is None and not _holds_its_examples(record, classifier, images):
        raise InputError(
            f"{record.name} is of another model: its examples no longer fool this one. Choose "
            "another folder."
        )
    else:
        record.begin(record.header["model"])
    record.add_images(digests)


def _holds_its_examples(record: Record, classifier: Classifier, images: Images) -> bool:
    """They lie on the boundary, so they show a change too small to move the logits of images."""
    if not (stored := record.first_examples(COMPARED_EXAMPLES, len(images))):
        return True
    points = np.array(
        [record.point(space, row, images[row : row + 1][0]) for space, row, _ in stored]
    )
    classes = [each for *_, each in stored]
    # Another CPU's rounding may undo one or two.
    return bool((classifier.decisions(points) != classes).sum() <= max(2, len(stored) // 8))


def _description(classifier: Classifier, images: np.ndarray, is_random: bool) -> dict[str, Any]:
    preprocessing = classifier.summary()
    del preprocessing["guessed"], preprocessing["output"]
    points = np.concatenate([classifier.probes[:6], images])
    passes = [classifier.outputs(points) for _ in range(RANDOM_PASSES if is_random else 1)]
    logits = np.nan_to_num(
        [classifier.output_type.logits(each)[:, :COMPARED_OUTPUTS] for each in passes]
    )
    if classifier.output_type.returns == "probabilities":
        # Nearer to 0 or 1, a probability that rounds differently would move its logarithm far.
        logits = logits.clip(-60 if classifier.output_type.sums_to_one else -8, 8)
    return {
        "weights": classifier.source.digest(),
        "convention": json.loads(json.dumps(preprocessing)),
        "logits": logits.mean(0).tolist(),
        "spread": float(logits.std(0).max()),
    }


def _difference(stored: dict[str, Any], given: dict[str, Any]) -> str | None:
    if stored.get("weights") != given["weights"]:
        return "its weights differ"
    if stored.get("convention") != given["convention"]:
        return "it is called with other preprocessing"
    count = min(len(stored.get("logits", ())), len(given["logits"]))
    before, now = (np.array(each.get("logits", ())[:count]) for each in (stored, given))
    # Another CPU rounds differently, and a random model's means lie a few errors apart.
    tolerance = 3e-4 * np.abs(now).max(initial=0) + 2 * max(
        stored.get("spread", 0), given["spread"]
    )
    is_same = count and before.shape == now.shape and np.allclose(before, now, 0, tolerance)
    return None if is_same else "its outputs differ"
