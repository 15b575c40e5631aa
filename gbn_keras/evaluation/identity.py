"""Keeps a record to one model and one sequence of images."""

import hashlib
import json
from typing import Any

import numpy as np

from gbn_core.errors import InputError
from gbn_keras.attacks.victim import Victim
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.record import Record

COMPARED_OUTPUTS = 32


def short_name(victim: Victim) -> str:
    """Tells one twin or surrogate from another."""
    outputs = np.array2string(
        victim.real_outputs(victim.probes[:2])[:, :COMPARED_OUTPUTS], precision=3
    )
    described = victim.real.source.digest() or outputs
    return hashlib.sha256(f"{described}{victim.real.convention}".encode()).hexdigest()[:16]


def claim(
    record: Record, judge: Victim, images: Images, labels: np.ndarray, is_random: bool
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
    model = _description(judge, images[:1], is_random)
    if record.header is None:
        record.begin(model)
    elif difference := _difference(record.header.get("model", {}), model):
        raise InputError(f"{record.name} is of another model: {difference}. Choose another folder.")
    record.add_images(digests)


def _description(judge: Victim, image: np.ndarray, is_random: bool) -> dict[str, Any]:
    convention = judge.real.summary()
    del convention["guessed"], convention["output"]
    outputs = judge.real_outputs(np.concatenate([image, judge.probes[:6]]))[:, :COMPARED_OUTPUTS]
    return {
        "weights": judge.real.source.digest(),
        "convention": json.loads(json.dumps(convention)),
        "outputs": None if is_random else np.nan_to_num(outputs).tolist(),
    }


def _difference(stored: dict[str, Any], given: dict[str, Any]) -> str | None:
    if stored.get("weights") != given["weights"]:
        return "its weights differ"
    if stored.get("convention") != given["convention"]:
        return "it is called with another convention"
    before, now = (np.array(each.get("outputs") or [[0.0]]) for each in (stored, given))
    # Another CPU rounds differently.
    is_same = before.shape == now.shape and np.allclose(before, now, 0, 1e-4 * np.abs(now).max())
    return None if is_same else "its outputs differ"
