"""Counts a method's passes through the network, so that budgets compare across machines."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import gbn_keras as gbn
from gbn_keras.methods import Method

IMAGES = 4


def passes_per_image(method: Method, threat: gbn.ThreatModel) -> int:
    """In one training step of a tiny model. A forward pass is 1, and a gradient 2 more."""
    passes = tf.Variable(0.0, trainable=False)

    @tf.custom_gradient
    def counted(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            passes.assign_add(2 * tf.cast(tf.shape(gradient)[0], "float32"))
            return gradient

        passes.assign_add(tf.cast(tf.shape(logits)[0], "float32"))
        return logits, backward

    small = gbn.models.lenet((16, 16, 1), 3, method.normalization, method.num_domains(threat))
    meter = keras.layers.Lambda(lambda logits: counted(logits), output_shape=(3,))
    model = gbn.AdversarialModel(keras.Model(small.input, meter(small.output)), threat, method)
    model.compile("adam", jit_compile=False)
    images, labels = np.full((IMAGES, 16, 16, 1), 0.5, "float32"), np.arange(IMAGES) % 3
    # The first step also probes the model.
    model.train_on_batch(images, labels)
    passes.assign(0)
    model.train_on_batch(images, labels)
    return round(float(passes) / IMAGES)
