"""Reads from a Keras model what its files should say about it."""

import dataclasses
from typing import Any

import keras

from export.commands import UsageError
from export.metadata import Metadata
from export.runner import ImageShape, checked_image_shape
from gbn_keras.layers.inspection import gated_layers


def describe(model: Any, metadata: Metadata) -> tuple[keras.Model, Metadata]:
    """The classifier in `model`, and `metadata` completed from it."""
    classifier, threat = model, None
    # A model of the user's own may well call its last layers `classifier`.
    is_wrapper = hasattr(model, "threat") or not isinstance(model, keras.Layer)
    if is_wrapper and hasattr(model, "classifier"):
        classifier = model.classifier
        threat = getattr(getattr(model, "threat", None), "radii", None)
    if not isinstance(classifier, keras.Model):
        raise UsageError(
            f"Expected a keras.Model or a gbn.AdversarialModel; got {type(classifier).__name__}."
        )
    shape: Any = image_shape(classifier)
    gatings = {layer.gating for layer in gated_layers(classifier)}
    return classifier, dataclasses.replace(
        metadata,
        threat=metadata.threat or threat,
        image_shape=metadata.image_shape if None in shape else shape,
        gating="hard" if "hard" in gatings else "soft" if gatings else None,
    )


def image_shape(classifier: keras.Model) -> ImageShape:
    """`(height, width, channels)`, with `None` where the classifier takes any size."""
    if not classifier.built:
        raise UsageError(f"{classifier.name} is not built. Call it on a batch of images first.")
    inputs = getattr(classifier, "inputs", None)
    if inputs is None:  # A subclassed model knows only the shape that it was first called on.
        shape = (classifier.get_build_config() or {}).get("input_shape", (None,) * 4)
        return checked_image_shape(classifier.name, [(shape, "float32")])
    return checked_image_shape(classifier.name, [(each.shape, each.dtype) for each in inputs])
