"""The loss that `compile` was given, applied to each example's logits."""

import inspect
from typing import Any

import keras
from keras import ops

from gbn_keras.backend import Tensor


def class_numbers(labels: Tensor) -> Tensor:
    if len(labels.shape) > 1 and labels.shape[-1] != 1:
        labels = ops.argmax(labels, axis=-1)
    return ops.cast(ops.reshape(labels, (-1,)), "int32")


def example_losses(loss: Any, labels: Tensor, logits: Tensor, has_one_output: bool) -> Tensor:
    """Cross-entropy if `loss` is None. A loss with `from_logits=False` is given probabilities."""
    if loss is None:
        return ops.sparse_categorical_crossentropy(class_numbers(labels), logits, from_logits=True)
    loss = keras.losses.get(loss)
    if isinstance(loss, keras.Loss):
        function, from_logits = loss.call, loss.get_config().get("from_logits", True)
    else:
        parameter = inspect.signature(loss).parameters.get("from_logits")
        function, from_logits = loss, parameter is None or parameter.default
    outputs = logits if from_logits else ops.softmax(logits)
    if has_one_output:
        outputs, labels = outputs[:, 1:], ops.reshape(labels, (-1, 1))
    values = function(ops.cast(labels, "float32"), outputs)
    return ops.cast(values, "float32") * ops.ones_like(logits[:, 0])
