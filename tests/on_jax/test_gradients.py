"""What the kinds of gradient do on JAX, and what is read from a model's graph there."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gbn_keras as gbn
from gbn_keras import gradients
from gbn_keras.calling.wrapped import classifier_of
from tests.helpers import SHAPE, batch, compiled, dense_net

pytestmark = pytest.mark.skipif(keras.backend.backend() != "jax", reason="run by `make test-jax`")
IMAGES, LABELS = batch(8, num_classes=2)
POINTS = IMAGES.reshape(8, -1)


def first_logit(logits, gates, data):
    return logits[:, 0]


@pytest.mark.parametrize(
    "kind", [gradients.SoftenedActivations, gradients.StraightThrough, gradients.SkipPreprocessing]
)
def test_another_backward_pass_is_refused_and_not_replaced(kind):
    classifier = classifier_of(dense_net(), IMAGES)
    assert "TensorFlow" in kind().obstacle(classifier) and not kind().applies_to(classifier)
    with pytest.raises(gbn.InputError, match="needs the TensorFlow backend"):
        gradients.Averaged(kind())(classifier, first_logit, POINTS, LABELS)


def test_averaging_draws_anew_for_each_sample():
    class AlwaysNoisy(layers.GaussianNoise):
        def call(self, x):
            return super().call(x, training=True)

    stack = [AlwaysNoisy(1.0, seed=0), layers.Flatten(), layers.Dense(2)]
    classifier = classifier_of(keras.Sequential([keras.Input(SHAPE), *stack]), IMAGES)
    kind = gradients.Averaged(samples=4)
    found = kind(classifier, first_logit, POINTS, LABELS).sampled_logits
    assert len({*found[0, :, 0], *kind.sampled_logits(classifier, POINTS)[0, :, 0]}) == 8


@pytest.mark.parametrize(
    ("width", "last", "returns", "sums_to_one"),
    [
        (1, None, "logits", False),
        (1, "sigmoid", "probabilities", False),
        (2, "sigmoid", "probabilities", False),
        (3, None, "logits", False),
        (3, "softmax", "probabilities", True),
        (3, lambda z: ops.sigmoid(z) / 2 + ops.sigmoid(2 * z) / 2, "probabilities", False),
    ],
)
def test_a_last_kernel_of_zeros_does_not_hide_the_output_type(width, last, returns, sums_to_one):
    head = layers.Dense(width, last, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input(SHAPE), layers.Flatten(), head])
    found = classifier_of(model, IMAGES).output_type
    assert (found.returns, found.sums_to_one) == (returns, sums_to_one)
    assert found.is_activation == isinstance(last, str)


def test_a_last_kernel_of_zeros_learns():
    head = layers.Dense(2, kernel_initializer="zeros")
    model = compiled(keras.Sequential([keras.Input(SHAPE), layers.Flatten(), head]), "vanilla")
    losses = model.fit(IMAGES, LABELS, epochs=3, verbose=0).history["loss"]
    assert losses[0] == pytest.approx(np.log(2)) and losses[-1] < losses[0]
