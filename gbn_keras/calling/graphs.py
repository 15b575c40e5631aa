"""Shows the end of a traced model to `gbn_core.last_operation`, on TensorFlow and on JAX."""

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

_NAMES_OF_JAX_PRIMITIVES = {
    "dot_general": "matmul", "conv_general_dilated": "conv", "logistic": "sigmoid",
    "convert_element_type": "cast", "broadcast_in_dim": "reshape", "reduce_sum": "sum",
    "concatenate": "concat",
}  # fmt: skip


def _describer(images: Tensor) -> Describe:
    return lambda tensor: (IMAGES if tensor is images else tensor.op.type, list(tensor.op.inputs))


def last_operation_between(images: Tensor, outputs: Tensor) -> LastOperation:
    return last_operation_of(outputs, _describer(images))


def last_operation(function: Callable[[Tensor], Tensor], inputs: np.ndarray) -> LastOperation:
    """How `function` computes its result from a batch like `inputs`."""
    if keras.backend.backend() != "tensorflow":
        return _last_operation_on_jax(function, inputs)
    import tensorflow as tf

    spec = tf.TensorSpec((None, *inputs.shape[1:]), inputs.dtype)
    traced = tf.function(function, autograph=False).get_concrete_function(spec)
    return last_operation_between(traced.inputs[0], traced.outputs[0])


def _last_operation_on_jax(
    function: Callable[[Tensor], Tensor], inputs: np.ndarray
) -> LastOperation:
    import jax

    with keras.StatelessScope():
        graph = jax.make_jaxpr(function)(inputs).jaxpr
    makers = {id(value): equation for equation in graph.eqns for value in equation.outvars}

    def describe(value: Any) -> tuple[str, list[Any]]:
        if (equation := makers.get(id(value))) is None:
            return IMAGES if value is graph.invars[0] else "constant", []
        # A jitted function goes by its own name.
        name, before = equation.params.get("name", equation.primitive.name), equation.invars
        if name == "div" and is_softmax(*before):
            return "softmax", before
        return _NAMES_OF_JAX_PRIMITIVES.get(name, name), before

    def is_softmax(numerator: Any, denominator: Any) -> bool:
        """JAX writes it out, as `exp / sum(exp)`."""
        while (made := describe(denominator))[0] in ("reshape", "cast", "sum"):
            denominator = made[1][0]
        return denominator is numerator and made[0] == "exp"

    return last_operation_of(graph.outvars[0], describe)


def scores_behind(outputs: Tensor) -> Any:
    """What a final softmax or sigmoid was given, or None. Only TensorFlow lets it be reached."""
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
