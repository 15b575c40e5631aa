"""What the kinds of gradient do on JAX, and what is read from a model's graph there."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gbn_keras as gbn
from gbn_keras import gradients
from gbn_keras.calling.wrapped import classifier_of
from tests.helpers import SHAPE, batch, compiled, dense_net
from tests.on_jax.kinks import softened_gradients

pytestmark = pytest.mark.skipif(keras.backend.backend() != "jax", reason="run by `make test-jax`")
IMAGES, LABELS = batch(8, num_classes=2)
POINTS = IMAGES.reshape(8, -1)


def first_logit(logits, gates, data):
    return logits[:, 0]


def test_a_softened_relu_has_the_slope_of_a_softsign_and_the_loss_is_not_softened():
    model = keras.Sequential(
        [keras.Input(SHAPE), layers.Flatten(), layers.Dense(6, "relu"), layers.Dense(2)]
    )
    first, bias, last, _ = model.get_weights()
    units = POINTS @ first + bias
    scaled = units / (0.3 * np.abs(units).mean(1, keepdims=True))
    slopes, logits = 0.5 + 0.5 * scaled / (1 + np.abs(scaled)), np.asarray(model(IMAGES))
    found = gradients.SoftenedActivations(0.3)(
        classifier_of(model, IMAGES), lambda z, *_: ops.tanh(z[:, 0]), POINTS, LABELS
    )
    expected = (slopes * last[:, 0]) @ first.T / np.cosh(logits[:, :1]) ** 2
    np.testing.assert_allclose(found.gradient, expected, atol=1e-5)
    np.testing.assert_allclose(found.logits, logits, atol=1e-5)


def test_softened_gradients_are_saved_for_tensorflow_to_check(tmp_path_factory):
    found = softened_gradients()
    np.savez(tmp_path_factory.getbasetemp() / "softened.npz", **found)
    assert all(np.isfinite(each).all() and each.any() for each in found.values())


@pytest.mark.parametrize("kind", [gradients.StraightThrough, gradients.SkipPreprocessing])
def test_another_backward_pass_is_refused_and_not_replaced(kind):
    classifier = classifier_of(dense_net(), IMAGES)
    assert "TensorFlow" in kind().obstacle(classifier) and not kind().applies_to(classifier)
    with pytest.raises(gbn.InputError, match="needs the TensorFlow backend"):
        gradients.Averaged(kind())(classifier, first_logit, POINTS, LABELS)


@pytest.mark.parametrize("gradient", [gradients.Exact(), gradients.SoftenedActivations()], ids=str)
def test_averaging_draws_anew_for_each_sample(gradient):
    class AlwaysNoisy(layers.GaussianNoise):
        def call(self, x):
            return super().call(x, training=True)

    stack = [AlwaysNoisy(1.0, seed=0), layers.Flatten(), layers.Dense(2)]
    classifier = classifier_of(keras.Sequential([keras.Input(SHAPE), *stack]), IMAGES)
    kind = gradients.Averaged(gradient, 4)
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
