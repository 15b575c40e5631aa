"""What a Keras model's files say about it, and `.keras` files that hold this as one more member."""

import dataclasses
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import keras

from gbn_core.destination import staged
from gbn_core.errors import InputError
from gbn_core.metadata import FILE_NAME, Metadata
from gbn_keras.calling.wrapped import WrappedModel, image_shape_of
from gbn_keras.layers.inspection import gated_layers


def classifier_in(model: Any) -> keras.Model:
    """`model`, or the classifier that an `AdversarialModel` trains."""
    # A model of the user's own may well call its last layers `classifier`.
    is_trainer = hasattr(model, "threat") or not isinstance(model, keras.Layer)
    classifier = model.classifier if is_trainer and hasattr(model, "classifier") else model
    if not isinstance(classifier, keras.Model):
        raise InputError(
            f"Expected a keras.Model or a gbn.AdversarialModel; got {type(classifier).__name__}."
        )
    if isinstance(classifier, WrappedModel) and classifier.model is None:
        raise InputError(
            f"{classifier.source.name} is not a Keras model, so it cannot be exported from here. "
            "Deploy it with its own framework."
        )
    return classifier


def describe(model: Any, metadata: Metadata) -> tuple[keras.Model, Metadata]:
    """The classifier in `model`, and `metadata` completed from it."""
    classifier = classifier_in(model)
    inner: Any = classifier.model if isinstance(classifier, WrappedModel) else classifier
    if not inner.built:
        raise InputError(f"{inner.name} is not built. Call it on a batch of images first.")
    threat = None if classifier is model else getattr(getattr(model, "threat", None), "radii", None)
    shape: Any = image_shape_of(classifier, as_built=True) or (None,) * 3
    names = classifier.class_names if isinstance(classifier, WrappedModel) else None
    gatings = {layer.gating for layer in gated_layers(classifier)}
    return classifier, dataclasses.replace(
        metadata,
        class_names=metadata.class_names or (names and tuple(names)),
        threat=metadata.threat or threat,
        image_shape=metadata.image_shape if None in shape else shape,
        gating="hard" if "hard" in gatings else "soft" if gatings else None,
    )


def save_keras(classifier: Any, path: str | PathLike[str], metadata: Metadata) -> Path:
    """Saves the classifier to a new file that `keras.saving.load_model` opens too.

    The image shape and the gating are read from the classifier.
    """
    path = Path(path)
    if path.suffix != ".keras":
        raise InputError(f"Keras opens only files that end in .keras; got {path}.")
    classifier, metadata = describe(classifier, metadata)
    with staged(path) as draft:
        classifier.save(draft)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.writestr(FILE_NAME, metadata.to_json())
    return path
