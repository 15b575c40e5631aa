"""The training attack `shrinking-pgd`, against closed forms."""

import numpy as np
import pytest

import gbn_keras as gbn
from gbn_core.errors import InputError
from gbn_keras import methods
from tests.helpers import batch, classes, compiled, lengths, switch_model
from tests.linear import RADII, largest_gain, linear_classifier
from tests.test_methods import made_by

SHAPE, PIXELS = (8, 6, 1), 48


@pytest.mark.parametrize("norm", RADII)
def test_it_ends_in_the_ball_near_a_linear_models_worst_point(norm):
    kernel = np.random.default_rng(0).normal(size=(PIXELS, 2))
    images, labels = batch(16, SHAPE, num_classes=2)
    classifier, radius = linear_classifier(kernel, np.zeros(2), SHAPE), RADII[norm]
    method, threat = (
        methods.AVG(attack="shrinking-pgd", steps=30),
        gbn.ThreatModel(**{norm: radius}),
    )
    found = made_by(method, classifier, (images, labels), threat)[norm][0]
    assert found.min() >= 0 and found.max() <= 1
    assert lengths(norm, found, images).max() <= radius * (1 + 1e-4)
    for image, point, label in zip(images, found, labels, strict=True):
        slope = kernel[:, 1 - label] - kernel[:, label]
        most = largest_gain(slope, image.ravel(), norm, radius)
        assert slope @ (point - image).ravel() > 0.93 * most


def test_a_quarter_of_the_images_aim_at_the_second_rival():
    # Each rival reads its own pixel, and class 3 is so far behind that only an aim finds it.
    kernel, bias = np.eye(PIXELS, 4), np.array([0, 40, 20, -20])
    kernel[:, 1] = 0
    images, labels = np.full((800, *SHAPE), 0.5, "float32"), np.ones(800, "int32")
    method, threat = methods.AVG(attack="shrinking-pgd", steps=4), gbn.ThreatModel(l2=0.2)
    found = made_by(method, linear_classifier(kernel, bias, SHAPE), (images, labels), threat)
    moved = (found["l2"][0] - images).reshape(800, -1).argmax(1)
    assert np.bincount(moved, minlength=4) / 800 == pytest.approx([0.25, 0, 0.75, 0], abs=0.05)


@pytest.mark.parametrize(("attack", "share"), [("shrinking-pgd", 0.6), ("pgd", 0.0)])
def test_softening_gets_through_a_saturated_gate(attack, share):
    classifier, images, labels = switch_model(sharpness=40.0)
    data = np.repeat(images, 50, axis=0), np.repeat(labels, 50)
    method = methods.HardenedGBN(attack=attack, steps=6, random_start=False)
    model = compiled(classifier, method, gbn.ThreatModel(linf=0.1), rate=0.0)
    found = made_by(method, classifier, data, model.threat)["linf"][0]
    assert np.mean(classes(classifier, found) != 0) == pytest.approx(share, abs=0.07)


def test_it_trains_the_pretrained_model_in_the_compiled_step():
    classifier, data = gbn.models.pretrained("mnist"), batch(8, (28, 28, 1), num_classes=10)
    method = methods.HardenedGBN(attack="shrinking-pgd", steps=2)
    model = compiled(classifier, method, gbn.ThreatModel(l1=10, l2=2, linf=0.3), rate=0.001)
    losses = model.fit(*data, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("method", [methods.TRADES, methods.MSD, methods.PAT])
def test_a_method_with_its_own_loss_or_attack_refuses_it(method):
    with pytest.raises(InputError, match="attack"):
        method(attack="shrinking-pgd")
