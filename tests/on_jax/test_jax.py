"""`make test-jax` runs these where TensorFlow is not installed."""

import sys

import keras
import numpy as np
import pytest
from keras import layers

import gbn_keras as gbn
from gbn_keras.methods import Fast
from tests.helpers import (
    SHAPE,
    FixedBatch,
    batch,
    classes,
    compiled,
    dense_net,
    flat_weights,
    gated_net,
    switch_model,
)
from tests.linear import linear_problem
from training.recipes import Recipe
from training.runs.assembly import make_optimizer

pytestmark = pytest.mark.skipif(keras.backend.backend() != "jax", reason="run by `make test-jax`")


def test_a_step_is_saved_for_tensorflow_to_check(tmp_path_factory):
    model = compiled(gated_net(), FixedBatch())
    model.fit(*batch(), verbose=0)
    model.classifier.save(tmp_path_factory.getbasetemp() / "stepped.keras")
    assert (flat_weights(model.classifier) != flat_weights(gated_net())).any()
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("name", ["gbn", "gbn-fast", "pat", "eat", "ramp"])
def test_fit_lowers_the_validation_loss(name):
    method = gbn.methods.METHODS[name](steps=2, averaging=0.5, schedule="cosine", warmup_epochs=1)
    norm = (
        gbn.GatedBatchNormalization(2, momentum=0.5)
        if name.startswith("gbn")
        else layers.BatchNormalization(momentum=0.5)
    )
    classifier = keras.Sequential([
        keras.Input(SHAPE), layers.Conv2D(4, 2, kernel_regularizer="l2"), norm, layers.ReLU(),
        layers.Flatten(), layers.Dropout(0.1), layers.Dense(2),
    ])  # fmt: skip
    images, labels = batch(64, num_classes=2)
    images = (images + labels.reshape(-1, 1, 1, 1)).astype("float32") / 2
    model = compiled(classifier, method, gbn.ThreatModel(linf=0.05), rate=0.05)
    history = model.fit(
        images, labels, epochs=12, validation_data=(images, labels), verbose=0
    ).history
    assert history["val_loss"][-1] < history["val_loss"][0]
    assert history["val_clean_accuracy"][-1] > 0.8


def test_dense_l1_and_midpoint_steps_train_with_muon():
    threat, method = gbn.ThreatModel(l1=0.3, linf=0.03), Fast(dense_l1=True, midpoint=True)
    classifier = keras.Sequential(
        [keras.Input(SHAPE), layers.Conv2D(4, 2), layers.Flatten(), layers.Dense(2)]
    )
    images, labels = batch(64, num_classes=2)
    images = (images + labels.reshape(-1, 1, 1, 1)).astype("float32") / 2
    model = gbn.AdversarialModel(classifier, threat, method)
    model.compile(make_optimizer(Recipe(optimizer="muon", learning_rate=0.05)))
    history = model.fit(images, labels, 16, 12, validation_data=(images, labels), verbose=0).history
    assert history["val_loss"][-1] < history["val_loss"][0] / 2
    assert history["val_union_accuracy"][-1] > 0.9


def test_fit_learns_certificates():
    labels = np.arange(64) % 2
    images = 0.3 + 0.4 * np.eye(3, dtype="float32")[labels, None, None] * np.ones((8, 8, 1), "f")
    threat = gbn.ThreatModel(2, 0.5, 0.04)
    model = gbn.AdversarialModel(gbn.models.lipschitz_net((8, 8, 3), 2, threat), threat)
    model.compile("adam")
    model.fit(images, labels, 8, epochs=10, verbose=0)
    assert (classes(model.classifier, images) == labels).all()
    # No radius can reach beyond the middle between the two images.
    half = np.linalg.norm(images[0] - images[1]) / 2
    radii = gbn.certify(model, images[:2])["l2"]
    assert (radii > 0.5).all() and radii.sum() < 2 * half


def test_float16_learns():
    keras.config.set_dtype_policy("mixed_float16")
    model = compiled(gated_net(), FixedBatch())
    losses = model.fit(*batch(), epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_standard_is_sound_and_tight_on_a_linear_model(norm):
    model, data, distance = linear_problem(norm, 4)
    below, above = (
        gbn.evaluate(model, *data, gbn.ThreatModel(**{norm: s * distance})) for s in (0.999, 1.001)
    )
    assert (below.union, above.union) == (1, 0)
    # Some kinds of gradient need TensorFlow, and the report must say that survivors escaped them.
    assert not below.is_complete and {each["lacking"] for each in below.untried} == {"gradient"}


def test_gate_aware_attacks_reach_hard_gates():
    assert gbn.evaluate(*switch_model("hard"), gbn.ThreatModel(linf=0.1), "quick").union == 0


def test_a_softmax_is_seen_through():
    images, _ = batch(32)
    labels = np.argmax(dense_net()(images), 1)
    plain, soft = (
        gbn.evaluate(dense_net(activation=last), images, labels, gbn.ThreatModel(linf=0.05), "pgd")
        for last in (None, "softmax")
    )
    assert 0 < plain.union == soft.union < 1


def test_fmn_comes_from_another_class_to_the_known_distance():
    model, (images, labels), distance = linear_problem("l2", 8)
    found = gbn.attacks.FMN("l2", 1.01 * distance)(model, images, labels)
    assert (classes(model, found) != labels).all()


@pytest.mark.parametrize(
    "kind", [gbn.attacks.GateEvasion, gbn.attacks.TargetedSoftGates, gbn.attacks.SoftGatesFMN]
)
def test_the_targeted_gate_attacks_work_on_a_shared_gate(kind):
    model = gbn.convert(gbn.models.lenet((16, 16, 1), 2, "bn"), 2, gates="shared", gating="hard")
    images, _ = batch(4, (16, 16, 1))
    labels = classes(model, images)
    assert (classes(model, kind("l2", 8, steps=10)(model, images, labels)) != labels).all()
