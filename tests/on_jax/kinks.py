"""Each operation that is softened, in a model that is the same on both backends."""

import keras
import numpy as np
from keras import layers, ops

import gbn_keras as gbn
from gbn_keras import gradients
from gbn_keras.calling.wrapped import classifier_of
from tests.helpers import SHAPE, batch

KINKS = {
    "relu": layers.ReLU,
    "relu6": lambda: layers.ReLU(6.0),
    "sigmoid": lambda: layers.Activation("sigmoid"),
    "tanh": lambda: layers.Activation("tanh"),
    "softplus": lambda: layers.Activation("softplus"),
    "clip": lambda: layers.Lambda(lambda x: ops.maximum(ops.minimum(x, 1.0), -1.0)),
    "maximum": lambda: layers.Lambda(lambda x: ops.maximum(x, x[..., :1] / 2)),
    "pooling": lambda: layers.MaxPooling2D(3, 2, "same"),
    "gates": lambda: gbn.GatedBatchNormalization(3),
}


def softened_gradients():
    images, labels = batch(4)
    found = {}
    for name, kink in KINKS.items():
        stack = [layers.Conv2D(3, 2), kink(), layers.Flatten(), layers.Dense(3)]
        model = keras.Sequential([keras.Input(SHAPE), *stack])
        for weight in model.trainable_weights:
            weight.assign(np.random.default_rng(0).normal(0, 2, weight.shape))
        found[name] = gradients.SoftenedActivations(0.3)(
            classifier_of(model, images), lambda z, *_: z[:, 0], images.reshape(4, -1), labels
        ).gradient
    return found
