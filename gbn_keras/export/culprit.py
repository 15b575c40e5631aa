"""Names the layer that keeps a model from being exported to ONNX."""

import re
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import tensorflow as tf

from gbn_core.errors import InputError
from gbn_core.metadata import Metadata
from gbn_keras.export import onnx_writer, parity
from gbn_keras.layers.inspection import all_layers, gated_layers


def of_conversion(error: onnx_writer.Unconvertible, model: keras.Model) -> InputError:
    """The error of a failed conversion, with the layer to replace."""
    return _advice(str(error), _named_in(error.scopes, model))


def of_check(error: InputError, model: keras.Model, scratch: Path) -> InputError:
    """The error of a failed check, with the layer to replace if one is wrong on its own."""
    if (layer := _first_diverging(model, scratch)) is None:
        return InputError(str(error))
    cause = "ONNX Runtime does not compute what Keras does, so the file was not kept."
    return _advice(cause, layer)


def _advice(cause: str, layer: keras.Layer | None) -> InputError:
    return InputError(f"{cause} Replace the layer {_described(layer)}, or export a SavedModel.")


def _described(layer: keras.Layer | None) -> str:
    if layer is None:
        return "that needs it"
    activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
    detail = "" if activation == "linear" else f" with {activation}"
    return f"{layer.name} ({type(layer).__name__}{detail})"


def _named_in(scopes: str, model: keras.Model) -> keras.Layer | None:
    """A node's name holds those of the layers around it, the innermost last."""
    layers = {layer.name: layer for layer in all_layers(model)}
    for scope in reversed(re.findall(r"[\w.-]+(?=/)", scopes)):
        # TensorFlow numbers a scope that comes twice.
        if layer := layers.get(scope) or layers.get(re.sub(r"_\d+$", "", scope)):
            return layer
    return None


def _first_diverging(model: keras.Model, scratch: Path) -> keras.Layer | None:
    """A wrong result names no node, so each layer with inputs of a known size is exported alone."""
    gated = gated_layers(model)
    for layer in all_layers(model):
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
        onnx_writer.write(function, scratch, Metadata())
        [found] = onnxruntime.InferenceSession(scratch).run(None, {"images": inputs})
    except Exception:  # Whatever stops the layer alone has stopped the model too.
        return False
    return parity.agree(found, function(tf.constant(inputs)).numpy())
