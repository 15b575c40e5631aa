"""Analysis by synthesis, against its definition."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize

import gbn_keras as gbn
from tests.commands.tools import history, report
from tests.helpers import batch, classes, dense_net
from training import run
from training.data import load_data

SHAPE, THREAT = (28, 28, 1), gbn.ThreatModel(l2=1.5)


@pytest.fixture(scope="module")
def digits():
    train = load_data("mnist-sample").train
    rows = np.flatnonzero(train.labels < 2)[:400]
    return train.images(rows), train.labels[rows]


@pytest.fixture(scope="module")
def classifier(digits):
    keras.utils.set_random_seed(0)
    classifier = gbn.models.analysis_by_synthesis(SHAPE, 2, samples=200)
    model = gbn.AdversarialModel(classifier, THREAT, "abs", seed=0)
    model.compile(keras.optimizers.Adam(0.005))
    # A prediction before training must not leave its decoded samples behind.
    classifier(digits[0][:2])
    # The last batch has one image, and so lacks a class.
    model.fit(digits[0][19:], digits[1][19:], 20, epochs=3, verbose=0)
    return classifier


def losses(decoder, image, latents):
    latents = np.reshape(latents, (-1, 8)).astype("float32")
    errors = np.square(np.array(decoder(latents), "float64") - image).sum((1, 2, 3))
    return errors + np.square(latents).sum(1) / 2


def test_it_learns_and_survives_saving(classifier, digits, tmp_path):
    images, labels = (each[:19] for each in digits)
    assert (classes(classifier, images) == labels).mean() > 0.8
    classifier.save(tmp_path / "abs.keras")
    loaded = keras.saving.load_model(tmp_path / "abs.keras")
    np.testing.assert_allclose(loaded(images[:3]), classifier(images[:3]), rtol=1e-5)


def test_a_logit_is_minus_the_smallest_loss(classifier, digits):
    layer, image = classifier.layers[-1], digits[0][:1]
    for decoder, logit in zip(layer.decoders, np.array(classifier(image))[0], strict=True):
        samples = layer.latents.numpy()
        start = samples[losses(decoder, image, samples).argmin()]

        def value_and_slope(z, decoder=decoder):
            near = losses(decoder, image, z + 0.01 * np.r_[np.zeros((1, 8)), np.eye(8), -np.eye(8)])
            return near[0], (near[1:9] - near[9:]) / 0.02

        least = optimize.minimize(value_and_slope, start, jac=True, options={"maxiter": 15}).fun
        assert least < losses(decoder, image, start)[0] - 0.1
        assert -logit == pytest.approx(least, rel=0.01)


def test_the_gradient_is_that_of_the_whole_search(classifier, digits):
    image = tf.constant(digits[0][:1])
    with tf.GradientTape() as tape:
        tape.watch(image)
        logit = classifier(image)[0, 0]
    gradient = tape.gradient(logit, image).numpy()
    step = 0.05 * gradient / np.linalg.norm(gradient)
    rise = np.diff(np.array(classifier(np.r_[image - step, image + step]))[:, 0])[0]
    assert rise / 0.1 == pytest.approx(np.linalg.norm(gradient), rel=0.05)


@pytest.mark.parametrize(("spread", "variance"), [(0, 0.5), (500, 1)])
def test_the_training_loss_is_error_plus_kl_and_cannot_overflow(digits, spread, variance):
    layer = gbn.models.analysis_by_synthesis(SHAPE, 2, samples=1).layers[-1]
    last, image = layer.encoders[1].layers[-1], digits[0][:1]
    last.set_weights([0 * last.kernel, np.repeat([0.3, spread], 8)])
    latents = np.full((1, 8), 0.3 + np.sqrt(variance), "float32")
    error = np.square(layer.decoders[1](latents) - image).sum()
    kl = 8 * (0.3**2 + variance - 1 - np.log(variance)) / 2
    found = layer.training_losses(image, np.array([1]), np.ones((1, 8), "float32"))
    assert float(found[0]) == pytest.approx(error + kl, rel=1e-4)


def test_what_it_cannot_do_is_refused(classifier, tmp_path):
    with pytest.raises(gbn.InputError, match="calls Python as it runs"):
        gbn.export.to_onnx(classifier, tmp_path / "abs.onnx")
    with pytest.raises(gbn.InputError, match="Only the method abs"):
        gbn.AdversarialModel(classifier, THREAT, "avg")
    with pytest.raises(gbn.InputError, match="trains only analysis_by_synthesis"):
        gbn.AdversarialModel(dense_net(), THREAT, "abs")
    with pytest.raises(gbn.InputError, match="--image-size 28"):
        gbn.models.analysis_by_synthesis((32, 32, 3), 10)


@pytest.mark.slow
def test_the_method_alone_picks_the_model_and_validates_without_attacks(tmp_path):
    images, labels = batch(24, SHAPE, 2)
    arrays = {"x_train": images, "y_train": labels, "x_test": 1 - images[:2], "y_test": labels[:2]}
    np.savez(tmp_path / "data.npz", **arrays)
    flags = ["--data", str(tmp_path / "data.npz"), "--epochs", "1", "--suite", "none"]
    assert run.main(["--method", "abs", *flags, "--out", str(tmp_path / "run")]) == 0
    assert 'model = "analysis_by_synthesis"' in (tmp_path / "run" / "config.toml").read_text()
    assert "val_union_accuracy" not in history(tmp_path / "run")[0]
    assert any("no model.onnx" in each for each in report(tmp_path / "run")["warnings"])
