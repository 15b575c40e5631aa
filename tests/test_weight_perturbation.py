"""A step with `weight_perturbation` takes its gradient at worse weights. Also run on JAX."""

from dataclasses import dataclass

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import softmax

import gbn_keras as gbn
from tests.helpers import SHAPE, FixedBatch, batch, compiled, dense_net, flat_weights, gated_net

# Enough for several examples in each domain.
IMAGES, LABELS = batch(48)


@dataclass(frozen=True, kw_only=True)
class Clean(gbn.methods.Method):
    def examples(self, step):
        return {"clean": gbn.methods.Examples(step.images)}


def stepped(classifier, method):
    model = compiled(classifier, method)
    return model.train_on_batch(IMAGES, LABELS, return_dict=True)["loss"]


@pytest.mark.parametrize("penalty", [0, 0.3])
def test_a_linear_model_steps_as_in_numpy(penalty):
    random = np.random.default_rng(0)
    kernel, bias, flat = random.normal(size=(20, 3)), random.normal(size=3), IMAGES.reshape(48, -1)

    def gradients(at):
        errors = (softmax(flat @ at + bias, axis=1) - np.eye(3)[LABELS]) / 48
        return flat.T @ errors + 2 * penalty * at, errors.sum(0)

    ascent = gradients(kernel)[0]
    worse = kernel + 0.2 * np.linalg.norm(kernel) * ascent / np.linalg.norm(ascent)
    last = layers.Dense(3, kernel_regularizer=keras.regularizers.L2(penalty))
    classifier = keras.Sequential([keras.Input(SHAPE), layers.Flatten(), last])
    classifier.set_weights([kernel, bias])
    stepped(classifier, Clean(weight_perturbation=0.2))
    weights = zip(classifier.get_weights(), (kernel, bias), gradients(worse), strict=True)
    for found, before, gradient in weights:
        np.testing.assert_allclose(found, before - 0.1 * gradient, atol=1e-5)


def test_the_statistics_and_the_logged_loss_are_those_of_the_real_weights():
    plain, perturbed = (layers.BatchNormalization(momentum=0.5) for _ in range(2))
    loss = stepped(dense_net(plain), Clean())
    assert stepped(dense_net(perturbed), Clean(weight_perturbation=0.2)) == pytest.approx(loss)
    np.testing.assert_allclose(perturbed.get_weights()[2:], plain.get_weights()[2:], atol=1e-6)
    assert np.abs(perturbed.gamma.numpy() - plain.gamma.numpy()).max() > 1e-3


def test_both_passes_take_the_same_random_branches():
    plain, perturbed = gated_net(), gated_net()
    stepped(plain, gbn.methods.FastGBN(warmup_share=0))
    stepped(perturbed, gbn.methods.FastGBN(warmup_share=0, weight_perturbation=1e-7))
    np.testing.assert_allclose(flat_weights(perturbed), flat_weights(plain), atol=1e-5)


def test_the_second_pass_reaches_every_weight_of_a_rewritten_network():
    def weights_after(size):
        keras.utils.set_random_seed(0)
        classifier = keras.Sequential([
            keras.Input(SHAPE), layers.Conv2D(64, 3, padding="same"), layers.BatchNormalization(),
            layers.Conv2D(64, 3, padding="same"), gbn.GatedBatchNormalization(4),
            layers.GlobalAveragePooling2D(), layers.Dense(3),
        ])  # fmt: skip
        stepped(classifier, FixedBatch(weight_perturbation=size))
        return flat_weights(classifier)

    np.testing.assert_allclose(weights_after(1e-7), weights_after(0), atol=1e-5)


def test_kernels_without_a_gradient_or_a_length_stay_finite():
    classifier = dense_net()
    classifier.layers[-1].kernel.assign(np.zeros((8, 3)))
    stepped(classifier, Clean(weight_perturbation=0.2))
    assert np.isfinite(flat_weights(classifier)).all()
    assert classifier.layers[-1].kernel.numpy().any()


@pytest.mark.parametrize("size", [-0.1, 1, float("nan")])
def test_a_size_that_is_no_share_is_refused(size):
    with pytest.raises(gbn.InputError, match="weight_perturbation"):
        gbn.methods.Fast(weight_perturbation=size)
