"""Finds the layer that ONNX Runtime computes differently, by exporting each one alone."""

from pathlib import Path

import keras
import numpy as np
import onnxruntime
import tensorflow as tf

from gbn_core.metadata import Metadata
from gbn_keras.export import onnx_writer, parity
from gbn_keras.layers.inspection import all_layers, gated_layers


def first_diverging(classifier: keras.Model, scratch: Path) -> keras.Layer | None:
    """Among the layers from one tensor of a known size to another."""
    gated = gated_layers(classifier)
    for layer in all_layers(classifier):
        ends = [getattr(layer, name, None) for name in ("input", "output")]
        is_simple = all(isinstance(each, keras.KerasTensor) for each in ends)
        if not is_simple or isinstance(layer, keras.Model | keras.layers.InputLayer):
            continue
        is_known = None not in layer.input.shape[1:] and layer.input.dtype == "float32"
        if is_known and layer not in gated and not _agrees(layer, scratch):
            return layer
    return None


def _agrees(layer: keras.Layer, scratch: Path) -> bool:
    inputs = np.random.default_rng(0).random((2, *layer.input.shape[1:]), "float32")
    spec = tf.TensorSpec((None, *inputs.shape[1:]), name="images")
    try:
        function = tf.function(lambda x: layer(x)).get_concrete_function(spec)
        onnx_writer.write(function, scratch, Metadata(), layer)
        [found] = onnxruntime.InferenceSession(scratch).run(None, {"images": inputs})
    except Exception:  # Whatever stops the layer alone has stopped the model too.
        return False
    return parity.agree(found, function(tf.constant(inputs)).numpy())
