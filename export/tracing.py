"""A classifier as one float32 graph from images to logits, with Keras's answers to check it by."""

import contextlib
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from export import parity
from export.classifiers import image_shape
from export.commands import UsageError
from export.metadata import Metadata
from export.runner import brief
from gbn_keras import backend, routing
from gbn_keras.layers.inspection import all_layers, computing_in

_SIDE_FOR_ANY_SIZE = 96


class Trace(NamedTuple):
    function: Any  # A concrete function with one argument, "images".
    probes: np.ndarray
    logits: np.ndarray  # What Keras gives for the probes.


def on_cpu() -> contextlib.AbstractContextManager[None]:
    """A GPU multiplies in TensorFloat-32, which is too coarse for the check."""
    return tf.device("/cpu:0")


def trace_logits(classifier: keras.Model, metadata: Metadata) -> Trace:
    if keras.backend.backend() != "tensorflow":
        raise UsageError("Export needs TensorFlow. Set KERAS_BACKEND=tensorflow.")
    shape = image_shape(classifier)
    if other := {layer.variable_dtype for layer in all_layers(classifier)} - {"float32"}:
        raise UsageError(
            f"{classifier.name} has layers of dtype {min(other)}, and exports are float32. "
            "Build it under a float32 or mixed policy, and copy the weights with `set_weights`."
        )
    shape = (shape[0], shape[1], shape[2] or (metadata.image_shape or (3,))[-1])
    probes = parity.probe_images(
        metadata.image_shape or tuple(size or _SIDE_FOR_ANY_SIZE for size in shape)
    )
    with computing_in(classifier, "float32"):
        outputs, gate_logits = _run_eagerly(classifier, probes)
        kept = parity.furthest_from_ties(gate_logits, len(probes))
        probes, outputs = probes[kept], outputs[kept]
        is_probability = parity.are_probabilities(outputs)
        is_changed = False

        def logits(images: tf.Tensor) -> tf.Tensor:
            nonlocal is_changed
            with routing():
                scores = _only_output(classifier, classifier(images, training=False))
            result = _as_logits(scores, is_probability)
            is_changed = result is not scores
            return tf.ensure_shape(tf.cast(result, tf.float32), [None, max(outputs.shape[1], 2)])

        spec = tf.TensorSpec((None, *shape), tf.float32, name="images")
        function = tf.function(logits).get_concrete_function(spec)
    with on_cpu():
        traced, again = (function(tf.constant(probes)).numpy() for _ in range(2))
    if not parity.agree(traced, again):
        raise UsageError(
            f"{classifier.name} is random at inference, so no export can be checked. "
            "Look for a layer that is called with training=True."
        )
    if metadata.class_names is not None and len(metadata.class_names) != traced.shape[1]:
        raise UsageError(
            f"{classifier.name} has {traced.shape[1]} classes, and {len(metadata.class_names)} "
            "class names were given. Give one for each class."
        )
    # Eager Keras does not show what went into a final activation.
    return Trace(function, probes, traced if is_changed else outputs)


def _run_eagerly(
    classifier: keras.Model, images: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    try:
        with on_cpu(), routing() as orders:
            returned = classifier(tf.constant(images), training=False)
    except (TypeError, ValueError, tf.errors.OpError) as error:
        raise UsageError(
            f"{classifier.name} does not run on images of shape {images.shape[1:]}: "
            f"{brief(error)}. Build it with an input of a fixed size."
        ) from error
    outputs = np.asarray(_only_output(classifier, returned), np.float32)
    if not np.isfinite(outputs).all():
        raise UsageError(
            f"{classifier.name} gives NaN or infinite outputs. Export an earlier checkpoint."
        )
    return outputs, [np.asarray(logits) for logits in orders.gate_logits]


def _only_output(classifier: keras.Model, returned: Any) -> tf.Tensor:
    outputs = keras.tree.flatten(returned)
    if len(outputs) != 1 or len(outputs[0].shape) != 2:
        raise UsageError(
            f"{classifier.name} returns shapes {[tuple(each.shape[1:]) for each in outputs]} for "
            "an image. Export a model whose one output is a score for each class."
        )
    return outputs[0]


def _as_logits(scores: tf.Tensor, is_probability: bool) -> tf.Tensor:
    logits, is_certain = backend.before_activation(scores)
    if logits is None:
        hides_softmax = is_probability and not is_certain
        logits = tf.math.log(tf.maximum(scores, 1e-30)) if hides_softmax else scores
    # With a logit for each class, argmax and softmax serve every export alike.
    return tf.pad(logits, [[0, 0], [1, 0]]) if logits.shape[-1] == 1 else logits
