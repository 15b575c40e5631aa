"""A classifier as one float32 graph from images to logits, with Keras's answers to check it by."""

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gbn_core import certified
from gbn_core.errors import InputError
from gbn_core.layout import square_image
from gbn_core.metadata import Metadata
from gbn_keras.calling import gate_marks
from gbn_keras.calling.classifier import Classifier
from gbn_keras.calling.keras_model import SIDE_FOR_ANY_SIZE
from gbn_keras.calling.wrapped import image_shape_of, parts_of
from gbn_keras.certificates.certify import proof_of
from gbn_keras.certificates.proof import Proof
from gbn_keras.export import parity
from gbn_keras.layers.inspection import all_layers
from gbn_keras.layers.routing import routing

# Keras wraps these in guards, which would triple the time that the radii take.
_BARE_OPS = SimpleNamespace(
    argmax=tf.argmax,
    take=tf.gather,
    max=tf.reduce_max,
    min=tf.reduce_min,
    maximum=tf.maximum,
    sum=tf.reduce_sum,
    clip=tf.clip_by_value,
    reshape=tf.reshape,
    sqrt=tf.sqrt,
    expand_dims=tf.expand_dims,
)


class Trace(NamedTuple):
    function: Any  # A concrete function with one argument, "images".
    classifier: Classifier
    probes: np.ndarray
    outputs: np.ndarray  # What the model itself returns for the probes, uncompiled.
    logits: np.ndarray  # What `function` returns for them.
    proof: Proof | None  # With one, `function` returns the logits and the radii by name.


def on_cpu() -> contextlib.AbstractContextManager[None]:
    """A GPU multiplies in TensorFloat-32, which is too coarse for the check."""
    return tf.device("/cpu:0")


def trace_logits(model: keras.Model, metadata: Metadata) -> Trace:
    if keras.backend.backend() != "tensorflow":
        raise InputError("Export needs TensorFlow. Set KERAS_BACKEND=tensorflow.")
    if other := {layer.variable_dtype for layer in all_layers(model)} - {"float32"}:
        raise InputError(
            f"{model.name} has layers of dtype {min(other)}, and exports are float32. "
            "Build it under a float32 or mixed policy, and copy the weights with `set_weights`."
        )
    shape = _input_shape(model, metadata)
    probes = parity.probe_images(
        metadata.image_shape or tuple(size or SIDE_FOR_ANY_SIZE for size in shape)
    )
    with on_cpu(), routing():
        classifier = Classifier.built(*parts_of(model), probes.shape[1:], "float32")
        with routing() as seen:
            outputs = classifier.outputs(probes)
        if not np.isfinite(outputs).all():
            raise InputError(
                f"{model.name} gives NaN or infinite outputs. Export an earlier checkpoint."
            )
        kept = parity.furthest_from_ties(list(map(np.asarray, seen.gate_logits)), len(probes))
        probes, outputs = probes[kept], outputs[kept]
    function = concrete_logits(classifier, tf.TensorSpec((None, *shape), tf.float32, name="images"))
    if any("PyFunc" in each.type for each in function.graph.get_operations()):
        raise InputError(
            f"{model.name} calls Python as it runs, which no export can hold. "
            "Serve its .keras file."
        )
    with on_cpu():
        traced, again = (function(tf.constant(probes)).numpy() for _ in range(2))
    if not parity.agree(traced, again):
        raise InputError(
            f"{model.name} is random at inference, so no export can be checked. "
            "Look for a layer that is called with training=True."
        )
    if metadata.class_names is not None and len(metadata.class_names) != traced.shape[1]:
        raise InputError(
            f"{model.name} has {traced.shape[1]} classes, and {len(metadata.class_names)} "
            "class names were given. Give one for each class."
        )
    if proof := _proof(classifier):
        function = concrete_logits(classifier, function.structured_input_signature[0][0], proof)
    return Trace(function, classifier, probes, outputs, traced, proof)


def _proof(classifier: Classifier) -> Proof | None:
    try:
        return proof_of(classifier)
    except certified.LostProof as error:
        print(f"The export gets no {certified.OUTPUT}. {error}", file=sys.stderr)
    except certified.NoProof:
        pass
    return None


def concrete_logits(classifier: Classifier, spec: tf.TensorSpec, proof: Proof | None = None) -> Any:
    def logits(images: tf.Tensor) -> Any:
        with gate_marks.marking():
            found = tf.ensure_shape(classifier.logits(images), [None, classifier.num_classes])
        if proof is None:
            return found
        return {"logits": found, certified.OUTPUT: proof.radii(images, found, _BARE_OPS)}

    return tf.function(logits).get_concrete_function(spec)


def inlined(trace: Trace) -> Any:
    """The function without calls to XLA, behind which Keras hides some convolutions on a CPU."""
    if not any("PartitionedCall" in each.type for each in trace.function.graph.get_operations()):
        return trace.function
    with _inlining():
        spec = trace.function.structured_input_signature[0][0]
        return concrete_logits(trace.classifier, spec, trace.proof)


@contextlib.contextmanager
def _inlining() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _input_shape(model: keras.Model, metadata: Metadata) -> tuple[int | None, ...]:
    source = parts_of(model)[0]
    height, width, channels = image_shape_of(model, as_built=True) or (None,) * 3
    if source.input_shape is None or len(source.input_shape) != 1 or height:
        return height, width, channels or (metadata.image_shape or (3,))[-1]
    if (shape := metadata.image_shape or square_image(source)) is None:
        raise InputError(
            f"{model.name} takes {source.input_shape[0]} values, which make no square image. "
            "Call gbn.wrap(model) on a batch of images, and export that."
        )
    return shape
