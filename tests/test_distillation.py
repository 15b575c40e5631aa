"""The program that trains the robust start on a larger network's embeddings."""

import keras
import numpy as np
import pytest
from scipy.special import log_softmax

import gbn_keras as gbn
from benchmarks.methods import distillation
from gbn_keras.fitting import steps

SHAPE, CLASSES = (8, 8, 3), 3


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_the_loss_is_cross_entropy_and_the_missed_share_of_each_part_of_the_embeddings(random):
    labels = np.arange(6) % CLASSES
    embeddings = random.normal(5, [[1], [100]], (6, 2, 4))
    targets = distillation.targets_of(labels, CLASSES, embeddings)
    logits = random.normal(size=(6, CLASSES))
    mistakes = -log_softmax(logits, axis=1)[np.arange(6), labels]
    outputs = np.hstack([logits, targets[:, CLASSES:]])

    exact = distillation.distillation_loss(targets, outputs, CLASSES)
    outputs[:, -4:] = -distillation.DEPTH
    half_known = distillation.distillation_loss(targets, outputs, CLASSES)

    np.testing.assert_allclose(exact, mistakes, rtol=1e-5)
    assert np.mean(half_known - mistakes) == pytest.approx(distillation.EMBEDDING_WEIGHT / 2)


def test_neither_the_added_outputs_nor_the_kernels_scale_changes_a_prediction(random):
    start = gbn.models.backbone("resnet18", SHAPE, CLASSES, "bn", weights=None, stages=2)
    for weight in start.non_trainable_weights:
        if weight.name.startswith("moving_"):
            weight.assign(random.uniform(0.001, 1, weight.shape))
    images = random.random((4, *SHAPE), "float32")
    expected = start(images).numpy()

    student = distillation.with_outputs(start, CLASSES + 5)
    shares = log_softmax(student(images), axis=1)[:, :CLASSES]
    classifier = distillation.with_outputs(student, CLASSES)
    distillation.rescale_kernels(classifier)

    np.testing.assert_allclose(shares, log_softmax(expected, axis=1), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(classifier(images), expected, rtol=1e-3, atol=1e-4)
    scales = [
        np.sqrt(np.square(each).mean()) for each in classifier.get_weights() if each.ndim == 4
    ]
    np.testing.assert_allclose(scales, distillation.KERNEL_SCALE, rtol=1e-4)


def test_the_attack_moves_the_embedding_too(random):
    """The logits ignore the image, and the embedding is linear, so the worst step is known."""
    slopes = random.normal(size=np.prod(SHAPE))
    head = keras.layers.Dense(CLASSES + 1)
    student = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), head])
    head.set_weights([np.outer(slopes, np.eye(CLASSES + 1)[-1]), np.zeros(CLASSES + 1)])
    method = distillation.Distilling(noise=0, clean_share=0, warmup_share=0)
    model = gbn.AdversarialModel(student, gbn.ThreatModel(linf=0.1), method)
    model.compile("adam", loss=lambda y, out: distillation.distillation_loss(y, out, CLASSES))
    images = np.full((2, *SHAPE), 0.5, "float32")
    targets = np.array([[1, 0, 0, -100], [0, 1, 0, -100]], "float32")

    step = steps.make_step(model, (images, targets), 0)
    attacked = method.examples(step)["mixed"].images

    np.testing.assert_allclose(attacked, images + 0.1 * np.sign(slopes).reshape(SHAPE), atol=1e-6)
