"""The loss that `compile` was given, applied to each example's logits as Keras would apply it."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_core.output_type import SLACK
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.calling.wrapped import WrappedModel
from gbn_keras.inputs import as_array, checked_labels


def only_item(given: Any, subject: str) -> Any:
    """`given`, or what a list or dict of one item holds."""
    if isinstance(given, Mapping | list | tuple):
        if len(given) != 1:
            raise InputError(
                f"Training takes one {subject}; got {len(given)}. Of a model's several outputs, "
                "choose one with gbn.wrap(model, output=...)."
            )
        return only_item(
            next(iter(given.values() if isinstance(given, Mapping) else given)), subject
        )
    return given


def _is_per_class(labels: Any) -> bool:
    return len(labels.shape) > 1 and labels.shape[-1] != 1


def _compares_elementwise(loss: Any) -> bool:
    """Known only of Keras's own losses."""
    found = loss and keras.losses.get(loss)
    kind = found if inspect.isfunction(found) else type(found)
    return kind in vars(keras.losses).values() and "sparse" not in kind.__name__.lower()


def require_trainable(labels: Any, count: int, classifier: Classifier, loss: Any) -> None:
    """Besides class numbers, soft labels serve, and all that a loss of the user's may take."""
    labels, classes = as_array(labels, "labels"), classifier.num_classes
    is_wrapped = isinstance(getattr(classifier.source, "model", None), WrappedModel)
    if is_wrapped and classes == 2 and labels.size == count and _compares_elementwise(loss):
        raise InputError(
            "A wrapped model returns two logits, and this loss needs a label for each. Leave the "
            "loss out, use SparseCategoricalCrossentropy(from_logits=True), or give one-hot labels."
        )
    if len(labels) == count and np.isfinite(labels).all():
        is_share = labels.min() >= 0 and labels.max() <= 1
        if labels.shape[1:] == (classes,):
            if loss is not None or (is_share and np.allclose(labels.sum(1), 1, atol=SLACK)):
                return
            raise InputError(
                f"Labels of shape {labels.shape} must be one-hot, or probabilities that sum to 1. "
                "For others, give `compile` a loss that takes them."
            )
        is_binary = classifier.output_type.width == 1 or (classes == 2 and loss is None)
        is_signed = loss is not None and labels.min() >= -1 and labels.max() <= 1
        if labels.size == count and is_binary and (is_share or is_signed):
            return
    checked_labels(labels, count, classes)


def class_numbers(labels: Tensor, num_classes: int) -> Tensor:
    """What attacks and accuracies go by: of soft labels, the likeliest class."""
    if _is_per_class(labels):
        return ops.cast(ops.argmax(labels, axis=-1), "int32")
    labels = ops.cast(ops.reshape(labels, (-1,)), "float32")
    return ops.cast(labels > 0.5 if num_classes == 2 else labels, "int32")


def require_unrounded(labels: Tensor, classifier: Classifier, loss: Any) -> None:
    """In the compiled step, since only the first batch of a data set is seen before it."""
    is_float = "float" in keras.backend.standardize_dtype(labels.dtype)
    takes_shares = classifier.output_type.width == 1 or (
        classifier.num_classes == 2 and loss is None
    )
    if is_float and not _is_per_class(labels) and not takes_shares:
        backend.require(
            ops.all(ops.equal(labels, ops.round(labels))),
            "A batch has class numbers that are not whole. Give soft labels as one share for each "
            "class.",
        )


def example_losses(loss: Any, labels: Tensor, logits: Tensor, classifier: Classifier) -> Tensor:
    """Cross-entropy if `loss` is None.

    A loss is given the classifier's own outputs, unless it says with `from_logits` what it takes.
    """
    if loss is None:
        return _cross_entropy(labels, logits)
    loss = keras.losses.get(loss)
    if isinstance(loss, keras.Loss):
        function, from_logits = loss.call, loss.get_config().get("from_logits")
    else:
        parameter = inspect.signature(loss).parameters.get("from_logits")
        function, from_logits = loss, parameter and parameter.default
    labels = ops.cast(labels, "float32")
    if classifier.output_type.width == 1:
        labels = ops.reshape(labels, (-1, 1))
    values = ops.cast(function(labels, _for_loss(logits, classifier, from_logits)), "float32")
    if len(values.shape) > 1:
        reduce = ops.sum if getattr(loss, "reduction", None) == "sum" else ops.mean
        values = reduce(values, axis=tuple(range(1, len(values.shape))))
    return values * ops.ones_like(logits[:, 0])


def _for_loss(logits: Tensor, classifier: Classifier, from_logits: bool | None) -> Tensor:
    if from_logits is None or (
        not from_logits and classifier.output_type.returns == "probabilities"
    ):
        return classifier.own_outputs(logits)
    if classifier.output_type.width == 1:
        logit = logits[:, 1:] - logits[:, :1]
        return logit if from_logits else ops.sigmoid(logit)
    return logits if from_logits else ops.softmax(logits)


def _cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    if _is_per_class(labels):
        return ops.categorical_crossentropy(ops.cast(labels, "float32"), logits, from_logits=True)
    if logits.shape[-1] == 2 and "float" in keras.backend.standardize_dtype(labels.dtype):
        share = ops.reshape(ops.cast(labels, "float32"), (-1, 1))
        return _cross_entropy(ops.concatenate([1 - share, share], axis=1), logits)
    classes = ops.cast(ops.reshape(labels, (-1,)), "int32")
    return ops.sparse_categorical_crossentropy(classes, logits, from_logits=True)


def reduced_weights(loss: Any, weights: Tensor, labels: Tensor) -> Tensor:
    """Weights whose mean product with the examples' losses is the loss's own reduction."""
    reduction = getattr(loss and keras.losses.get(loss), "reduction", None)
    if reduction not in ("sum", "mean_with_sample_weight"):
        return weights
    ones = ops.ones_like(labels, "float32")
    count = backend.sum_over_replicas(ops.sum(ones))
    if reduction == "sum":
        return weights * count
    return weights * ops.divide_no_nan(count, backend.sum_over_replicas(ops.sum(weights * ones)))
