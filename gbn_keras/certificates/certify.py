"""`gbn.certify`, and the way from any model to its radii."""

from typing import Any

import numpy as np

from gbn_core.certified import Certifier, exported_certifier, require_plain_call
from gbn_core.names import NORMS
from gbn_core.predictor import Predictor
from gbn_keras import backend
from gbn_keras.calling.keras_model import KerasSource
from gbn_keras.calling.wrapped import images_for, opened, parts_of
from gbn_keras.certificates.proof import Proof
from gbn_keras.inputs import as_floats


def certify(classifier: Any, x: Any) -> dict[str, np.ndarray]:
    """For each norm and image, a radius within which the predicted class cannot change.

    The prediction may be wrong. The radii follow from the weights as they are now, and allow for
    float32 rounding.

    Args:
        classifier: A `gbn.models.lipschitz_net`, its `AdversarialModel`, or the path of its file or
            of an export.
        x: Channels-last images, float in [0, 1] or uint8.

    Raises:
        InputError: If the model has no proof.
    """
    model = opened(classifier)
    source, preprocessing = parts_of(model)
    if isinstance(source, KerasSource):
        Proof.of(source.model)  # This refusal says more than any about the images.
    images = images_for(model, x)
    predictor = Predictor.of(source, preprocessing, images.shape[1:])
    certifier, size = certifier_of(predictor), predictor.batch_size
    radii = [certifier(as_floats(images[at : at + size])) for at in range(0, len(images), size)]
    return dict(zip(NORMS, np.concatenate(radii).T, strict=True))


def proof_of(predictor: Predictor) -> Proof:
    """Of a Keras model, as `predictor` calls it."""
    assert isinstance(predictor.source, KerasSource)
    proof = Proof.of(predictor.source.model)
    require_plain_call(predictor)
    return proof


def certifier_of(predictor: Predictor) -> Certifier:
    if not isinstance(predictor.source, KerasSource):
        return exported_certifier(predictor)
    proof = proof_of(predictor)

    def radii(images: np.ndarray) -> np.ndarray:
        with backend.true_float32():
            return proof.radii(images, predictor.outputs(images))

    return radii
