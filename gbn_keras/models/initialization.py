"""The initial weights that most published programs train from."""

import math

import keras
from keras import layers

from gbn_keras.layers.inspection import all_layers


def initialize_as_pytorch(model: keras.Model) -> None:
    """Initializes every dense and convolutional kernel, gates included, within 1 / sqrt(fan in).

    Biases get the same range. Layers that are not trainable keep their weights.
    """
    for layer in all_layers(model):
        if isinstance(layer, layers.Dense | layers.Conv2D) and layer.trainable:
            bound = 1 / math.sqrt(math.prod(layer.kernel.shape[:-1]))
            for weight in layer.weights:
                weight.assign(keras.initializers.RandomUniform(-bound, bound)(weight.shape))
