"""Reads the end of a model that TensorFlow has traced. On JAX it cannot be read."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from gbn_core.last_operation import (
    IMAGES,
    Describe,
    LastOperation,
    final_activation,
    last_operation_of,
)
from gbn_keras.backend import Tensor, private


def _describer(images: Tensor) -> Describe:
    return lambda tensor: (IMAGES if tensor is images else tensor.op.type, list(tensor.op.inputs))


def last_operation_between(images: Tensor, outputs: Tensor) -> LastOperation:
    return last_operation_of(outputs, _describer(images))


def last_operation(function: Callable[[Tensor], Tensor], inputs: np.ndarray) -> LastOperation:
    """How `function` computes its result from a batch like `inputs`."""
    if keras.backend.backend() != "tensorflow":
        return "unknown"
    import tensorflow as tf

    spec = tf.TensorSpec((None, *inputs.shape[1:]), inputs.dtype)
    traced = tf.function(function, autograph=False).get_concrete_function(spec)
    return last_operation_between(traced.inputs[0], traced.outputs[0])


def scores_behind(outputs: Tensor) -> Any:
    """What a final softmax or sigmoid was given, or None if that cannot be reached."""
    if keras.backend.backend() != "tensorflow":
        return None
    import tensorflow as tf

    if not tf.is_symbolic_tensor(outputs):
        return private.keras_logits(outputs)
    if (activation := final_activation(outputs, _describer(None))) is None:
        return None
    [scores] = activation.op.inputs
    while outputs.op.type in ("Identity", "Cast", "EnsureShape"):
        outputs = outputs.op.inputs[0]
    # A reshape may put several softmaxes side by side, and only their logarithms compare.
    is_reshaped_softmax = activation.op.type == "Softmax" and outputs is not activation
    return tf.nn.log_softmax(scores) if is_reshaped_softmax else scores
