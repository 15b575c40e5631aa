import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from gbn_keras import ModeNormalization
from tests.test_layer import IMAGES, each_rank, randomized


def built(layer, x=IMAGES):
    layer.build(x.shape)
    return randomized(layer)


@each_rank
@pytest.mark.parametrize("training", [False, True])
def test_against_numpy(x, training):
    layer = built(ModeNormalization(3, momentum=0.8), x)
    gamma, beta, old_means, old_variances, kernel, bias = layer.get_weights()
    pixels = x.reshape(len(x), -1, 3)
    assignment = softmax(pixels.mean(1) @ kernel + bias, axis=1)
    means, variances = old_means.copy(), old_variances.copy()
    expected = beta
    for k, weights in enumerate(assignment.T):
        if training:
            means[k] = np.average(pixels.mean(1), 0, weights)
            variances[k] = np.average(((pixels - means[k]) ** 2).mean(1), 0, weights)
        normalized = (pixels - means[k]) / np.sqrt(variances[k] + 1e-5)
        expected = expected + gamma * weights[:, None, None] * normalized

    assert_allclose(layer(x, training=training), expected.reshape(x.shape), atol=1e-4)
    assert_allclose(layer.moving_mean, 0.8 * old_means + 0.2 * means, atol=1e-5)
    assert_allclose(layer.moving_variance, 0.8 * old_variances + 0.2 * variances, atol=1e-5)


@each_rank
@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": False}])
def test_one_mode_is_stock_batch_normalization(x, options):
    ours = built(ModeNormalization(1, **options), x)
    stock = built(keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5, **options), x)
    for training in (True, False):
        assert_allclose(ours(x, training=training), stock(x, training=training), atol=1e-4)


def test_a_frozen_layer_does_not_change():
    layer = built(ModeNormalization(trainable=False))
    assert_array_equal(layer(IMAGES, training=True), layer(IMAGES))
    assert not layer.trainable_weights


def test_a_keras_file_keeps_settings_weights_and_policy(tmp_path):
    layer = ModeNormalization(
        3, 0.5, 0.1, center=False, gamma_regularizer="l2", dtype="mixed_float16"
    )
    model = randomized(keras.Sequential([keras.Input(IMAGES.shape[1:]), layer]))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for training in (True, False):
        assert_array_equal(loaded(IMAGES, training=training), model(IMAGES, training=training))
    assert_allclose(loaded.losses, [0.01 * np.square(layer.gamma).sum()], rtol=1e-5)
