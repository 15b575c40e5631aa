"""A classifier is a value: it is traced once, and never stands for a model that has changed."""

import dataclasses
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gbn_keras as gbn
from gbn_core.output_type import guess_returns
from gbn_keras import gradients
from gbn_keras.calling.wrapped import classifier_of
from tests.calling.tools import IMAGES, KERNEL, LABELS, LOGITS, SHAPE, linear

POINTS = IMAGES.reshape(len(IMAGES), -1)


def first_logit(logits, gates, data):
    return logits[:, 0]


def ascent(model, kind=gradients.Exact(), count=8):  # noqa: B008
    classifier = classifier_of(model, IMAGES, batch_size=count)
    return kind(classifier, first_logit, POINTS[:count], LABELS[:count])


class Scaling(keras.Layer):
    def __init__(self, on_trace=lambda: None):
        super().__init__()
        self.factor, self.on_trace = 1.0, on_trace

    def call(self, x):
        if tf.is_symbolic_tensor(x):
            self.on_trace()
        return self.factor * x


def test_options_give_a_new_value():
    classifier = classifier_of(linear(), IMAGES)
    with pytest.raises(dataclasses.FrozenInstanceError):
        classifier.votes = 3
    changed = classifier.replace(votes=3, is_eight_bit=True)
    assert (classifier.votes, classifier.allowed(0.1)) == (1, 0.1)
    assert changed.votes == 3 and changed.allowed(0.1) > 0.1
    with pytest.raises(gbn.InputError, match="surrogate has 2 classes"):
        classifier.replace(surrogate=classifier_of(linear(kernel=KERNEL[:, :2]), IMAGES))


def test_a_wrapped_model_is_traced_once_for_each_kind():
    traces = []
    wrapped = gbn.wrap(linear(last=Scaling(lambda: traces.append(1))))
    classifier_of(wrapped, IMAGES)
    traces.clear()
    for count, softness in ((8, 0.1), (3, 0.5)):
        softened = gradients.SoftenedActivations(softness)
        for kind in (gradients.Exact(), softened, gradients.Averaged(softened, 2)):
            ascent(wrapped, kind, count)
    assert len(traces) == 2


def test_a_wrapped_model_follows_new_weights_and_settings():
    norm, scaling = layers.BatchNormalization(epsilon=1e-9), Scaling()
    stack = [layers.Conv2D(3, (6, 5)), norm, layers.Flatten(), scaling]
    wrapped = gbn.wrap(keras.Sequential([keras.Input(SHAPE), *stack]))

    def is_scaled_by(factor):
        found = ascent(wrapped)
        np.testing.assert_allclose(found.logits, factor * LOGITS[:8], atol=1e-4)
        np.testing.assert_allclose(found.gradient[0], factor * KERNEL[:, 0], atol=1e-4)

    ascent(wrapped)
    stack[0].set_weights([KERNEL.reshape(*SHAPE, 3), np.zeros(3)])
    norm.moving_variance.assign(np.full(3, 4))
    is_scaled_by(0.5)
    scaling.factor = -2.0
    is_scaled_by(-1)


def test_a_wrapped_function_follows_what_it_closes_over():
    kernel = KERNEL.copy()
    wrapped = gbn.wrap(lambda x: ops.reshape(x, (-1, 90)) @ kernel)
    ascent(wrapped)
    kernel *= -1
    np.testing.assert_allclose(ascent(wrapped).gradient[0], -KERNEL[:, 0], atol=1e-5)


def test_nothing_keeps_an_attacked_model_alive():
    model = keras.Sequential([keras.Input(SHAPE), layers.Conv2D(3, (6, 5)), layers.Flatten()])
    gbn.attacks.PGD("linf", 0.01, steps=2)(model, IMAGES, LABELS)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("row", "returns"), [([0, 0, 0], "logits"), ([0.1] * 3, "logits"), ([0.5] * 2, "probabilities")]
)
def test_outputs_that_never_move_are_probabilities_only_if_they_sum_to_one(row, returns):
    outputs = np.tile(np.float32(row), (4, 1))
    assert guess_returns("", outputs, lambda: outputs, lambda: "unknown") == returns
