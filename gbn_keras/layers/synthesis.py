"""Analysis by synthesis (Schott et al., 2019): the class whose decoder best explains an image."""

import math
import threading
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from gbn_core.errors import InputError, require_count
from gbn_keras import backend
from gbn_keras.adam import adam_direction, fresh_adam
from gbn_keras.backend import Tensor

SIDE, LATENTS = 28, 8
# Of the search: Adam's rate, and the radius within which a latent stays.
RATE, RADIUS = 0.05, 5.0
DECODED_AT_ONCE = 500


@keras.saving.register_keras_serializable("gbn_keras")
class Synthesis(keras.Layer):
    def __init__(self, num_classes: int, samples: int, steps: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        if keras.backend.backend() != "tensorflow":
            raise InputError("ABS needs TensorFlow. Set KERAS_BACKEND=tensorflow.")
        require_count("num_classes", num_classes, minimum=2)
        require_count("samples", samples)
        require_count("steps", steps, minimum=0)
        self.num_classes, self.samples, self.steps = num_classes, samples, steps
        self.supports_jit = False
        self._starts = _Starts()
        # Run eagerly, a search takes seconds for any batch.
        self._refine = backend.compile_function(self._refined)

    def build(self, shape: tuple[Any, ...]) -> None:
        self.encoders = [_encoder(shape[-1]) for _ in range(self.num_classes)]
        self.decoders = [_decoder(shape[-1]) for _ in range(self.num_classes)]
        self.latents = self.add_weight(
            name="latents",
            shape=(self.samples, LATENTS),
            initializer=keras.initializers.RandomNormal(0, 1),
            trainable=False,
        )

    def call(self, images: Tensor) -> Tensor:
        return -self._misfits(images, self.best_latents(ops.stop_gradient(images)))

    def best_latents(self, images: Tensor) -> Tensor:
        """`(batch, classes, LATENTS)`."""
        # In Python, where the samples' images can be kept until the weights change.
        start = backend.call_host(
            lambda batch: self._starts.nearest(self, batch), images, self.num_classes * LATENTS
        )
        start = ops.reshape(ops.stop_gradient(start), (-1, self.num_classes, LATENTS))
        return ops.stop_gradient(self._refine(images, start))

    def _refined(self, images: Tensor, start: Tensor) -> Tensor:
        def advance(loop: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            count, latents, adam = loop
            slope, _ = backend.input_gradient(lambda z: (self._misfits(images, z), ()), latents)
            direction, adam = adam_direction(adam, slope, epsilon=1e-8)
            latents -= RATE * direction
            length = ops.sqrt(ops.sum(ops.square(latents), axis=-1, keepdims=True))
            return count + 1, latents * RADIUS / ops.maximum(length, RADIUS), adam

        state = (0.0, start, fresh_adam(start))
        found = backend.while_loop(lambda loop: loop[0] < self.steps, advance, state)[1]
        return ops.stop_gradient(found)

    def _misfits(self, images: Tensor, latents: Tensor) -> Tensor:
        errors = [
            _squared_error(decoder(latents[:, number]), images)
            for number, decoder in enumerate(self.decoders)
        ]
        return ops.stack(errors, axis=1) + ops.sum(ops.square(latents), axis=-1) / 2

    def training_losses(self, images: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        """Each image's squared error plus KL, in its own class's autoencoder alone."""
        losses = ops.zeros_like(noise[:, 0])
        for number, (encoder, decoder) in enumerate(zip(self.encoders, self.decoders, strict=True)):
            rows = ops.nonzero(ops.equal(labels, number))[0]
            # oneDNN fails on an empty batch, so each class gets a blank image that does not count.
            own = ops.pad(ops.take(images, rows, axis=0), [(1, 0), (0, 0), (0, 0), (0, 0)])
            draws = ops.pad(ops.take(noise, rows, axis=0), [(1, 0), (0, 0)])
            mean, spread = ops.split(encoder(own), 2, axis=-1)
            # No wider than the prior: an unbounded variance overflows after one bad step.
            log_variance = ops.log_sigmoid(spread)
            latents = mean + ops.exp(log_variance / 2) * draws
            drift = ops.square(mean) + ops.exp(log_variance) - 1 - log_variance
            found = _squared_error(decoder(latents), own) + ops.sum(drift, axis=-1) / 2
            losses = ops.scatter_update(losses, rows[:, None], found[1:])
        return losses

    def compute_output_spec(self, images: Any) -> keras.KerasTensor:
        return keras.KerasTensor((images.shape[0], self.num_classes), "float32")

    def get_config(self) -> dict[str, Any]:
        sizes = {"num_classes": self.num_classes, "samples": self.samples, "steps": self.steps}
        return {**super().get_config(), **sizes}


class _Starts:
    """The images of the fixed latents, decoded once for each state of the weights."""

    def __init__(self) -> None:
        self.lock, self.weights = threading.Lock(), np.zeros(0)

    def nearest(self, layer: Synthesis, images: np.ndarray) -> np.ndarray:
        latents = layer.latents.numpy()
        learned = [each for decoder in layer.decoders for each in decoder.get_weights()]
        weights = np.concatenate([each.ravel() for each in (latents, *learned)])
        with self.lock:
            if not np.array_equal(weights, self.weights):
                self.tables = [_decoded(decoder, latents) for decoder in layer.decoders]
                self.weights = weights
        flat = images.reshape(len(images), math.prod(images.shape[1:]))
        best = [(offsets - 2 * flat @ decoded.T).argmin(1) for decoded, offsets in self.tables]
        return latents[np.stack(best, 1)].reshape(len(images), len(best) * LATENTS)


def _decoded(decoder: keras.Model, latents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Flat images, and the part of their loss that does not depend on the image to explain."""
    batches = np.array_split(latents, math.ceil(len(latents) / DECODED_AT_ONCE))
    flat = np.concatenate([np.reshape(decoder(each), (len(each), -1)) for each in batches])
    return flat, np.square(flat).sum(1) + np.square(latents).sum(1) / 2


def _squared_error(images: Tensor, others: Tensor) -> Tensor:
    return ops.sum(ops.square(images - others), axis=(1, 2, 3))


def _encoder(channels: int) -> keras.Model:
    """To each latent's mean, and the logit of its variance."""
    return keras.Sequential(
        [
            keras.Input((SIDE, SIDE, channels)),
            *(
                layers.Conv2D(*sizes, activation="elu", dtype="float32")
                for sizes in ((32, 5, 1), (32, 4, 2), (64, 3, 2))
            ),
            layers.Flatten(dtype="float32"),
            # A 5x5 convolution of a 5x5 map.
            layers.Dense(2 * LATENTS, dtype="float32"),
        ]
    )


def _decoder(channels: int) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((LATENTS,)),
            layers.Reshape((1, 1, LATENTS), dtype="float32"),
            *(
                layers.Conv2DTranspose(*sizes, activation="elu", dtype="float32")
                for sizes in ((32, 4, 1), (16, 5, 2), (16, 5, 2))
            ),
            layers.Conv2DTranspose(channels, 4, activation="sigmoid", dtype="float32"),
        ]
    )
