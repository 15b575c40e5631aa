"""A classifier as attacks see it: flattened images in, float32 logits out."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.errors import InputError
from gbn_keras.layers.fast_paths import fast_inference
from gbn_keras.layers.inspection import computing_in, gated_layers
from gbn_keras.threat.solvers import without_nan

PREDICTION_BATCH = 128
MOST_COMPILED_FUNCTIONS = 128


class BlackBox:
    """A classifier that can only be queried, such as an ONNX Runtime session.

    Args:
        predict: From a float32 NumPy batch of images to its logits or probabilities.
    """

    def __init__(self, predict: Callable[[np.ndarray], np.ndarray]) -> None:
        self.predict = predict
        self._width = 0

    def __call__(self, images: Tensor) -> Tensor:
        if not self._width:
            self._width = self._query(np.zeros((1, *images.shape[1:]), "float32")).shape[1]
        return backend.call_host(self._query, images, self._width)

    def _query(self, images: np.ndarray) -> np.ndarray:
        return np.asarray(self.predict(np.asarray(images)), "float32").reshape(len(images), -1)


def to_logits(outputs: Tensor, are_probabilities: bool) -> Tensor:
    """Float32 logits for at least two classes, from whatever a classifier ends in."""
    source, _ = backend.before_activation(outputs)
    values = ops.cast(outputs if source is None else source, "float32")
    if len(values.shape) == 1:
        values = values[:, None]
    is_binary = values.shape[-1] == 1
    if are_probabilities and source is None:
        values = ops.concatenate([1 - values, values], axis=-1) if is_binary else values
        return ops.log(ops.maximum(values, 1e-37))
    return ops.concatenate([ops.zeros_like(values), values], axis=-1) if is_binary else values


class Victim:
    """Wraps a classifier, which the caller keeps alive.

    Attributes:
        output_kind: What the classifier returns: `"logits"`, `"softmax"` or `"sigmoid"`.
        num_domains: Branches in its gated layers, or 0 if it has none that can be reached.
    """

    def __init__(self, classifier: Any, image_shape: tuple[int, ...]) -> None:
        self._classifier = weakref.ref(classifier)
        self._compiled: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self._is_layer = isinstance(classifier, keras.Layer)
        self.image_shape = image_shape
        self.is_differentiable = not isinstance(classifier, BlackBox)
        gated = gated_layers(classifier) if self._is_layer else []
        self.num_domains = min((layer.num_domains for layer in gated), default=0)
        self.output_kind, self.num_classes = self._inspect_outputs()

    def _outputs(self, images: Tensor) -> Tensor:
        classifier: Any = self._classifier()
        images = ops.reshape(images, (-1, *self.image_shape))
        with computing_in(classifier, "float32") if self._is_layer else contextlib.nullcontext():
            outputs = classifier(images, training=False) if self._is_layer else classifier(images)
        outputs = keras.tree.flatten(outputs)
        if len(outputs) != 1 or len(outputs[0].shape) > 2:
            raise InputError(
                "The classifier must have one output, of shape (batch, classes); got shapes "
                f"{[tuple(output.shape) for output in outputs]}."
            )
        return outputs[0]

    def _inspect_outputs(self) -> tuple[str, int]:
        noise = np.random.default_rng(0).random((6, int(np.prod(self.image_shape))), "float32")
        probes = np.concatenate([noise, noise.round(), 0 * noise[:1], 0 * noise[:1] + 1])
        self._outputs(ops.convert_to_tensor(probes[:1]))  # builds the classifier, if need be
        seen = {}

        def trace(images: Tensor) -> Tensor:
            outputs = self._outputs(images)
            source, seen["is_known"] = backend.before_activation(outputs)
            seen["is_activated"] = source is not None
            return outputs

        outputs = ops.convert_to_numpy(self._compile(trace)(probes)).reshape(len(probes), -1)
        self.has_one_output = is_binary = outputs.shape[1] == 1
        sum_to_one = bool(np.allclose(outputs.sum(1), 1, atol=1e-3))
        look_activated = outputs.min() >= 0 and outputs.max() <= 1 and (is_binary or sum_to_one)
        if not (seen["is_activated"] if seen["is_known"] else look_activated):
            return "logits", max(outputs.shape[1], 2)
        return "softmax" if sum_to_one and not is_binary else "sigmoid", max(outputs.shape[1], 2)

    def logits(self, images: Tensor) -> Tensor:
        classifier = self._classifier()
        with fast_inference(classifier) if self._is_layer else contextlib.nullcontext():
            return to_logits(self._outputs(images), self.output_kind != "logits")

    def climb(self, attack: Any, problem: Any, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return ascent(lambda at: attack.objective(self, problem, at), point)

    def predict_logits(self, images: np.ndarray) -> np.ndarray:
        return in_batches(self.compiled("logits", self.logits), images)

    def decisions(self, images: np.ndarray) -> np.ndarray:
        """The class that the real model gives each image; -1 where its output is not finite.

        It runs the classifier itself, uncompiled, and shares nothing with the attacks' traces.
        """
        outputs = in_batches(lambda batch: self._outputs(ops.convert_to_tensor(batch)), images)
        outputs = outputs.reshape(len(images), -1)
        if outputs.shape[1] == 1:
            classes = outputs[:, 0] > (0.5 if self.output_kind == "sigmoid" else 0)
        else:
            classes = outputs.argmax(1)
        is_usable = ~np.isnan(outputs).any(1) & np.isfinite(outputs.max(1))
        return np.where(is_usable, classes, -1).astype("int32")

    def compiled(self, key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, compiled once for each `key`, which must cover all that it closes over."""
        if key not in self._compiled:
            self._compiled[key] = self._compile(function)
            if len(self._compiled) > MOST_COMPILED_FUNCTIONS:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(key)
        return self._compiled[key]

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        classifier: Any = self._classifier()
        return backend.compile_function(function, classifier.variables if self._is_layer else ())


def in_batches(function: Callable[..., Tensor], *arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(
        [
            ops.convert_to_numpy(function(*(array[at : at + PREDICTION_BATCH] for array in arrays)))
            for at in range(0, len(arrays[0]), PREDICTION_BATCH)
        ]
    )


def ascent(objective: Callable[[Tensor], Any], point: Tensor) -> tuple[Tensor, Tensor, Any]:
    """For `objective(point) -> (losses, extra)`: the finite gradient, the losses and `extra`."""

    def with_losses(point: Tensor) -> tuple[Tensor, Any]:
        losses, extra = objective(point)
        return losses, (losses, extra)

    gradient, (losses, extra) = backend.input_gradient(with_losses, point)
    return _finite(gradient), losses, extra


_finite = backend.fused(without_nan)

_victims: "weakref.WeakKeyDictionary[Any, tuple[Hashable, Victim]]" = weakref.WeakKeyDictionary()


def victim_of(classifier: Any, image_shape: tuple[int, ...]) -> Victim:
    """The classifier's victim, whose compiled attacks last as long as the classifier does."""
    if not callable(classifier):
        raise InputError(f"Expected a Keras classifier; got {type(classifier).__name__}.")

    def traced_state() -> Hashable:
        if not isinstance(classifier, keras.Layer):
            return image_shape
        gatings = tuple(layer.gating for layer in gated_layers(classifier))
        layers = tuple(map(id, getattr(classifier, "layers", ())))
        return image_shape, gatings, layers, tuple(map(id, classifier.variables))

    if classifier not in _victims or _victims[classifier][0] != traced_state():
        victim = Victim(classifier, image_shape)
        _victims[classifier] = traced_state(), victim
    return _victims[classifier][1]
