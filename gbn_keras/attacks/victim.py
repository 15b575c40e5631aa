"""A classifier as attacks see it: flattened images in, float32 logits out."""

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.errors import InputError
from gbn_keras.layers.fast_paths import fast_inference
from gbn_keras.layers.inspection import computing_in, gated_layers
from gbn_keras.layers.routing import routing
from gbn_keras.threat.solvers import without_nan

PREDICTION_BATCH = 128
MOST_COMPILED_FUNCTIONS = 128

# Layers are switched to float32 and to their fast paths while they are called or traced.
_layers_in_use = threading.RLock()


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
        has_exact_logits: False if they are the logarithm of probabilities, which can underflow.
        num_domains: Branches in its gated layers, or 0 if it has none that can be reached.
    """

    def __init__(self, classifier: Any, image_shape: tuple[int, ...]) -> None:
        self._classifier = weakref.ref(classifier)
        self._compiled: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self.is_layer = isinstance(classifier, keras.Layer)
        self.image_shape = image_shape
        self.is_differentiable = not isinstance(classifier, BlackBox)
        noise = np.random.default_rng(0).random((6, int(np.prod(image_shape))), "float32")
        self.probes = np.concatenate([noise, noise.round(), 0 * noise[:1], 0 * noise[:1] + 1])
        # The first call builds the classifier, and would fix the routing of a traced function.
        self.real_outputs(self.probes[:1])
        with routing() as seen:
            self.real_outputs(self.probes[:1])
        self.num_domains = max((gate.shape[-1] for gate in seen.gate_logits), default=0)
        self.num_gates = len(seen.gate_logits)
        self._inspect_outputs()

    def _outputs(self, images: Tensor) -> Tensor:
        classifier: Any = self._classifier()
        images = ops.reshape(images, (-1, *self.image_shape))
        if self.is_layer:
            with _layers_in_use, computing_in(classifier, "float32"):
                outputs = classifier(images, training=False)
        else:
            outputs = classifier(images)
        outputs = keras.tree.flatten(outputs)
        if len(outputs) != 1 or len(outputs[0].shape) > 2:
            raise InputError(
                "The classifier must have one output, of shape (batch, classes); got shapes "
                f"{[tuple(output.shape) for output in outputs]}."
            )
        return outputs[0]

    def real_outputs(self, images: np.ndarray) -> np.ndarray:
        """From the classifier itself, uncompiled. It shares nothing with the attacks' traces."""
        outputs = in_batches(lambda batch: self._outputs(ops.convert_to_tensor(batch)), images)
        return outputs.reshape(len(images), -1)

    def _inspect_outputs(self) -> None:
        seen = {}

        def trace(images: Tensor) -> Tensor:
            outputs = self._outputs(images)
            source, seen["is_known"] = backend.before_activation(outputs)
            seen["is_activated"] = source is not None
            return outputs

        self._first_trace = self._compile(trace)
        outputs = in_batches(self._first_trace, self.probes).reshape(len(self.probes), -1)
        self.has_one_output = outputs.shape[1] == 1
        self.num_classes = max(outputs.shape[1], 2)
        is_softmax = not self.has_one_output and np.allclose(outputs.sum(1), 1, atol=1e-3)
        is_activated = seen["is_activated"]
        if not seen["is_known"]:
            if self.has_one_output and _are_probabilities(outputs):
                # Far outside the box a logit leaves [0, 1], and a probability does not.
                outputs = self.real_outputs(1000 * (self.probes - 0.5))
            is_activated = _are_probabilities(outputs) and (self.has_one_output or is_softmax)
        self.output_kind = ("softmax" if is_softmax else "sigmoid") if is_activated else "logits"
        self.has_exact_logits = seen["is_known"] or not is_activated

    def is_stale(self) -> bool:
        """Whether the classifier has changed in a way that its traces have not followed."""
        traced = in_batches(self._first_trace, self.probes[5:7]).reshape(2, -1)
        return not are_alike(traced, self.real_outputs(self.probes[5:7]))

    def logits(self, images: Tensor) -> Tensor:
        with contextlib.ExitStack() as stack:
            if self.is_layer:
                stack.enter_context(_layers_in_use)
                stack.enter_context(fast_inference(self._classifier()))
            return to_logits(self._outputs(images), self.output_kind != "logits")

    def climb(self, attack: Any, problem: Any, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return ascent(lambda at: attack.objective(self, problem, at), point)

    def predict_logits(self, images: np.ndarray) -> np.ndarray:
        return in_batches(self.compiled("logits", self.logits), images)

    def decisions(self, images: np.ndarray) -> np.ndarray:
        """The class that the real model gives each image; -1 where its output is not finite."""
        outputs = self.real_outputs(images)
        if self.has_one_output:
            classes = outputs[:, 0] > (0.5 if self.output_kind == "sigmoid" else 0)
        else:
            classes = outputs.argmax(1)
            is_tied = (outputs == outputs.max(1, keepdims=True)).sum(1) > 1
            if self.output_kind == "sigmoid" and is_tied.any():
                # Saturated sigmoids tie at 1, and would hide every attack on their logits.
                classes[is_tied] = self.predict_logits(images[is_tied]).argmax(1)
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
        return backend.compile_function(function, classifier.variables if self.is_layer else ())


def _are_probabilities(outputs: np.ndarray) -> bool:
    return not ((outputs < 0) | (outputs > 1 + 1e-6)).any()


def are_alike(outputs: np.ndarray, others: np.ndarray) -> bool:
    """Equal up to float32 rounding."""
    tolerance = 1e-4 * np.abs(np.nan_to_num(outputs, posinf=0, neginf=0)).max()
    return outputs.shape == others.shape and np.allclose(
        outputs, others, rtol=0, atol=tolerance, equal_nan=True
    )


@contextlib.contextmanager
def keeping_statistics(*classifiers: Any) -> Iterator[None]:
    """Undoes the updates of a model that calls a layer with `training=True` regardless."""
    saved = [
        (weight, weight.numpy())
        for classifier in classifiers
        if isinstance(classifier, keras.Layer)
        for weight in classifier.non_trainable_weights
    ]
    try:
        yield
    finally:
        for weight, before in saved:
            if not np.array_equal(weight.numpy(), before):
                weight.assign(before)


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

    def structure() -> Hashable:
        """What can change without showing on a probe."""
        if not isinstance(classifier, keras.Layer):
            return image_shape
        gatings = tuple(layer.gating for layer in gated_layers(classifier))
        return image_shape, gatings, tuple(map(id, classifier.variables))

    known, victim = _victims.get(classifier, (None, None))
    if victim is None or known != structure() or victim.is_stale():
        victim = Victim(classifier, image_shape)
        _victims[classifier] = structure(), victim
    return victim
