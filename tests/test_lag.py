"""Moving statistics that lag behind the weights are estimated anew. Also run on JAX."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers

import gbn_keras as gbn
from gbn_keras.fitting import statistics
from tests.helpers import SHAPE, FixedBatch, batch, classes, compiled, fixed_versions, flat_weights

pytestmark = pytest.mark.filterwarnings("error:Inference is far worse")

IMAGES, LABELS = batch(64)
IMAGES = IMAGES * np.float32(0.3)
IMAGES[np.arange(64), LABELS] = 1
FEATURES = IMAGES.reshape(64, -1) * 0.2 + 9


def head():
    """One step teaches it the classes, but features that are not centred make it say class 0."""
    kernel = np.tile([0.005, 0, -0.005], (20, 1)).astype("float32")
    return layers.Dense(3, kernel_initializer=lambda *_, **__: kernel)


def shifted_net(*stack):
    """Its features lie so far from 0 that the first statistics are useless."""
    front = [keras.Input(SHAPE), layers.Flatten(), layers.Rescaling(0.2, 9.0)]
    return keras.Sequential([*front, *stack, head()])


def accuracy(classifier):
    return np.mean(classes(classifier, IMAGES) == LABELS)


class Halves(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return IMAGES[index::2], LABELS[index::2]


@pytest.mark.parametrize("kind", ["arrays", "generator", "data set"])
def test_only_the_statistics_change_and_they_are_those_of_the_images(kind):
    norm = layers.BatchNormalization()
    classifier, ended = shifted_net(norm), []
    data = {
        "arrays": {"x": IMAGES, "y": LABELS},
        "generator": {"x": (Halves()[step % 2] for step in range(10))},
        "data set": {"x": Halves()},
    }[kind]
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ended.append([each.numpy() for each in norm.trainable_weights])
    )
    compiled(classifier, "vanilla").fit(**data, callbacks=[note], verbose=0)
    np.testing.assert_allclose(norm.moving_mean.numpy(), FEATURES.mean(0), rtol=1e-5)
    np.testing.assert_allclose(norm.moving_variance.numpy(), FEATURES.var(0), rtol=0.2)
    np.testing.assert_array_equal([each.numpy() for each in norm.trainable_weights], ended[-1])
    assert accuracy(classifier) == 1 and norm.momentum == 0.99


def test_each_branch_gets_the_moments_of_its_own_domain():
    norm = gbn.GatedBatchNormalization(4, momentum=0.999)
    classifier = shifted_net(norm)
    norm.gate.layers[-1].set_weights([np.zeros((32, 4)), np.array([30, 0, 0, 0])])
    norm.gate.trainable = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some gates")
        compiled(classifier, FixedBatch()).fit(IMAGES, LABELS, 64, verbose=0)
    expected = [each.reshape(64, -1).mean(0) * 0.2 + 9 for each in fixed_versions(IMAGES)]
    np.testing.assert_allclose(norm.moving_mean.numpy(), expected, rtol=1e-5)


def test_modes_are_renewed_and_the_last_figures_are_those_of_the_final_model():
    classifier = shifted_net(gbn.ModeNormalization(momentum=0.999))
    model = compiled(classifier, gbn.methods.MN(steps=1), gbn.ThreatModel(linf=0.01))
    history = model.fit(IMAGES, LABELS, epochs=2, validation_data=(IMAGES, LABELS), verbose=0)
    first, last = history.history["val_clean_accuracy"]
    assert first < 0.6 and last == accuracy(classifier) > 0.9


def test_frozen_layers_and_those_called_in_inference_stay():
    frozen, fixed = layers.BatchNormalization(trainable=False), layers.BatchNormalization()
    images = keras.Input(SHAPE)
    features = layers.Rescaling(0.2, 9.0)(layers.Flatten()(frozen(images)))
    features = fixed(layers.BatchNormalization()(features), training=False)
    classifier = keras.Model(images, head()(features))
    compiled(classifier, "vanilla").fit(IMAGES, LABELS, epochs=2, verbose=0)
    assert accuracy(classifier) == 1
    for layer in (frozen, fixed):
        assert (layer.moving_mean.numpy() == 0).all() and (layer.moving_variance.numpy() == 1).all()


def test_weights_that_a_callback_brings_back_are_renewed_and_the_last_figures_stay():
    classifier = shifted_net(layers.BatchNormalization())
    worst = keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True)
    history = compiled(classifier, "vanilla").fit(
        IMAGES, LABELS, epochs=3, validation_data=(IMAGES, LABELS), callbacks=[worst], verbose=0
    )
    assert accuracy(classifier) == 1 and history.history["val_clean_accuracy"][-1] < 0.6


def test_without_a_lag_nothing_is_compiled_and_the_weights_are_those_of_keras(monkeypatch):
    monkeypatch.setattr(statistics, "_compiled_survey", None)
    ours, plain = (shifted_net(layers.BatchNormalization(momentum=0.1)) for _ in range(2))
    plain.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    for model in (compiled(ours, "vanilla"), plain):
        model.fit(IMAGES, LABELS, 64, epochs=6, verbose=0)
    np.testing.assert_allclose(flat_weights(ours), flat_weights(plain), atol=1e-3)


def test_an_estimate_that_is_no_better_is_dropped_and_the_gap_is_told(monkeypatch):
    monkeypatch.setattr(statistics, "_mean_of_observed", lambda moments, old: old * np.nan)
    norm = layers.BatchNormalization(momentum=0.999)
    with pytest.warns(UserWarning, match="far worse than training"):
        compiled(shifted_net(norm), "vanilla").fit(IMAGES, LABELS, 64, epochs=2, verbose=0)
    np.testing.assert_allclose(norm.moving_mean.numpy(), FEATURES.mean(0) * 0.001999, rtol=1e-3)
