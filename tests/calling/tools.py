import keras
import numpy as np
from keras import layers

import gbn_keras as gbn

SHAPE = (6, 5, 3)
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
_random = np.random.default_rng(0)
IMAGES = _random.uniform(0.1, 0.9, (24, *SHAPE)).astype("float32")
KERNEL = _random.normal(size=(90, 3)).astype("float32")
KERNEL -= KERNEL.mean(0)
RADIUS = 0.015
THREAT = gbn.ThreatModel(linf=RADIUS)


def expected_logits(inputs, kernel=KERNEL):
    return inputs.reshape(len(inputs), -1) @ kernel


LOGITS = expected_logits(IMAGES)
LABELS = LOGITS.argmax(1)


def exact_survivors(logits=LOGITS, kernel=KERNEL):
    """Of a linear model in linf, where the box is out of reach."""
    labels = logits.argmax(1)
    gaps = logits[np.arange(len(logits)), labels, None] - logits
    largest_change = RADIUS * np.abs(kernel[:, labels, None] - kernel[:, None]).sum(0)
    survives = (gaps >= largest_change).all(1)
    assert 0.15 < survives.mean() < 0.9
    return survives


def linear(shape=SHAPE, last=None, kernel=KERNEL, name="image"):
    inputs = keras.Input(shape, name=name)
    head = layers.Dense(kernel.shape[1], use_bias=False, name="head")
    outputs = head(layers.Flatten()(inputs))
    head.set_weights([kernel])
    return keras.Model(inputs, last(outputs) if last else outputs)


def channels_first(kernel=KERNEL):
    """The kernel that gives the same logits on channels-first images."""
    return kernel.reshape(*SHAPE, -1).transpose(2, 0, 1, 3).reshape(90, -1)


def survivors(classifier, labels=LABELS, suite="quick", **options):
    return gbn.evaluate(classifier, IMAGES, labels, THREAT, suite, **options).survives["linf"]
