"""Each analysis on a model whose answer is known."""

import keras
import numpy as np
import pytest
from keras import layers

import gbn_keras as gbn
from gbn_keras import analysis
from tests.helpers import THREAT, batch, classes, dense_net, gated_net, lengths, switch_model
from tests.linear import linear_classifier, linear_problem

SWITCH_THREAT = gbn.ThreatModel(linf=0.1)


def shifted_versions(count=20):
    """Two domains that differ by 0.5 in every pixel."""
    images = np.random.default_rng(0).uniform(0, 0.4, (count, 1, 3, 1)).astype("float32")
    return {"clean": images, "linf": images + 0.5}


def normalizing(norm):
    return keras.Sequential([keras.Input((1, 3, 1)), layers.Flatten(), norm, layers.Dense(2)])


def undoing_the_shift():
    """Its gate tells the two domains apart, and branch 1 takes the 0.5 away."""
    norm = gbn.GatedBatchNormalization(2, gate=layers.Dense(2), gating="hard")
    model = normalizing(norm)
    norm.gate.set_weights([np.array([[0, 1], [0, 0], [0, 0]]), np.array([0, -0.45])])
    norm.moving_mean.assign([[0] * 3, [0.5] * 3])
    return model


def test_branch_statistics_are_the_moving_ones_of_any_normalization():
    (gated,) = analysis.branch_statistics(undoing_the_shift())
    assert gated["mean"].tolist() == [[0] * 3, [0.5] * 3] and (gated["variance"] == 1).all()
    (plain,) = analysis.branch_statistics(normalizing(layers.BatchNormalization()))
    assert plain["mean"].shape == (1, 3)


def test_alignment_is_whole_after_a_layer_that_undoes_the_domains_and_unmoved_by_plain_bn():
    examples = shifted_versions()
    spread = examples["clean"].reshape(20, 3).var(0)
    expected = np.mean(spread / (spread + 0.25**2))
    gated = analysis.feature_alignment(undoing_the_shift(), examples)
    assert (gated["before"].score, gated["after"].score) == pytest.approx((expected, 1), abs=1e-4)

    def distance_between_domains(points):
        return np.linalg.norm(points[0].mean(0) - points[1].mean(0)) / points.std((0, 1)).max()

    assert distance_between_domains(gated["before"].embedding) > 1
    assert distance_between_domains(gated["after"].embedding) < 0.3

    norm = layers.BatchNormalization()
    model = normalizing(norm)
    norm.gamma.assign([0.1, 5, -2])
    plain = analysis.feature_alignment(model, examples)
    assert [side.score for side in plain.values()] == pytest.approx([expected] * 2, abs=1e-4)


def test_gate_confusion_counts_each_gates_choices():
    examples = shifted_versions()
    examples["linf"][:5, 0, 0] = 0
    confusion = analysis.gate_confusion(undoing_the_shift(), examples)
    assert confusion["clean"].tolist() == [[1, 0]] and confusion["linf"].tolist() == [[0.25, 0.75]]


def test_only_an_attack_on_the_gate_moves_it():
    model, images, labels = switch_model("hard")
    ordinary = analysis.domain_examples(model, images, labels, gbn.ThreatModel(l1=0.1), steps=50)
    assert lengths("l1", ordinary["l1"], images) == pytest.approx(0.1, rel=1e-4)
    assert analysis.gate_confusion(model, ordinary)["l1"].tolist() == [[1, 0]]
    for own, chosen in ((0, [0, 1]), (1, [1, 0])):
        fooling = analysis.gate_fooling_examples(
            model, images, labels, SWITCH_THREAT, branches={"linf": own}
        )
        assert lengths("linf", fooling["linf"], images).max() <= 0.1
        assert analysis.gate_confusion(model, fooling)["linf"].tolist() == [chosen]


def test_an_attack_through_a_branch_works_only_if_that_branch_is_like_the_real_model():
    model, images, labels = switch_model("hard")
    norm = model.layers[1]
    norm.gate.set_weights([np.zeros((2, 2)), np.array([1, 0])])
    norm.gamma.assign([[1, 1], [1, -1]])
    threat = gbn.ThreatModel(linf=0.501)
    norm.beta.assign([[0, -0.0001], [0, 0]])
    found = analysis.forced_branch_accuracy(model, images + 0.001, labels, threat)
    assert found == {"linf": [0.0, 1.0]}


def test_soft_gates_let_a_bad_branch_leak_in_and_hard_ones_do_not():
    model, images, labels = switch_model()
    norm = model.layers[1]
    norm.gate.set_weights([np.zeros((2, 2)), np.log([0.55, 0.45])])
    assert analysis.gating_accuracy(model, images, labels, SWITCH_THREAT) == {
        "soft": {"clean": 1.0, "linf": 0.0},
        "hard": {"clean": 1.0, "linf": 1.0},
    }
    assert norm.gating == "soft"


def test_fixed_gates_give_the_mixtures_logits_without_gates():
    model, (images, _), random = gated_net(), batch(), np.random.default_rng(0)
    for weight in model.layers[2].weights:
        weight.assign(random.uniform(0.5, 2, weight.shape))
    mixture = [0.1, 0.2, 0.3, 0.4]
    fixed = analysis.with_fixed_gates(model, mixture)
    with gbn.routing(mixture=mixture):
        np.testing.assert_allclose(fixed(images), model(images), atol=1e-5)
    assert type(fixed.layers[2]) is layers.BatchNormalization


def test_each_image_falls_at_the_step_that_reaches_the_boundary():
    model = linear_classifier(np.array([[1.0, -1.0]]), np.array([-0.5, 0.5]), (1, 1, 1))
    images = (0.5 + np.array([-0.1, 0.015, 0.045, 0.2])).reshape(4, 1, 1, 1)
    curves = analysis.accuracy_by_steps(model, images, [0] * 4, SWITCH_THREAT, steps=12)
    assert curves["linf"].tolist() == [0.75] * 2 + [0.5] * 3 + [0.25] * 8


def test_accuracy_falls_at_the_known_distance_from_the_boundary():
    model, data, distance = linear_problem("l2", 6)
    radii = [1.05 * distance, 0, 0.95 * distance]
    curve = analysis.accuracy_by_radius(model, *data, "l2", radii)
    assert curve == dict(zip(sorted(radii), [1.0, 1.0, 0.0], strict=True))


def test_a_model_that_reads_one_frequency_errs_only_there():
    rows, columns = np.mgrid[:8, :10]
    wave = np.cos(2 * np.pi * (1 * rows / 8 + 3 * columns / 10)).reshape(-1, 1)
    model = linear_classifier(wave * [0, 1, -1], np.array([1.0, 0, 0]), (8, 10, 1))
    images = np.full((5, 8, 10, 1), 0.5)
    down, across, errors = analysis.fourier_sensitivity(model, images, [0] * 5)
    assert (down.tolist(), across.tolist()) == (list(range(-4, 5)), list(range(-5, 6)))
    assert [(down[i], across[j]) for i, j in np.argwhere(errors)] == [(-1, -3), (1, 3)]
    assert errors.max() == 1


def test_statistics_from_another_domain_move_the_boundary_and_are_put_back():
    model, examples = normalizing(layers.BatchNormalization()), shifted_versions()
    model.layers[-1].set_weights([np.array([[0, 1], [0, 0], [0, 0]]), np.zeros(2)])
    first = examples["clean"][:, 0, 0, 0]
    labels, before = (first > first.mean()).astype(int), model.get_weights()
    mixtures = {"own": {"clean": 1}, "other": {"linf": 2}, "trained": None}
    found = analysis.accuracy_by_mixture(model, examples, labels, SWITCH_THREAT, mixtures)
    assert found["own"] == {"clean": 1.0, "linf": np.mean(np.abs(first - first.mean()) > 0.1)}
    assert found["other"]["clean"] == np.mean(labels == 0)
    assert found["trained"]["clean"] == np.mean(labels == 1)
    np.testing.assert_equal(model.get_weights(), before)


def test_theorem_1_predicts_the_gap_between_two_pooled_sets():
    examples = shifted_versions(4000)
    examples["linf"] = examples["clean"] * 0.5 + 0.6
    model = normalizing(layers.BatchNormalization())
    gaps = analysis.mixture_gap(model, examples, {"clean": 1, "linf": 1}, {"clean": 3, "linf": 1})
    clean, linf = (images[1::2].reshape(-1, 3).astype(float) for images in examples.values())
    first, second = np.concatenate([clean, linf]), np.concatenate([clean] * 3 + [linf])
    expected = {
        "mean": (second.mean(0) - first.mean(0)) / first.std(0),
        "variance": second.var(0) / first.var(0) - 1,
    }
    for statistic, gap in gaps.items():
        np.testing.assert_allclose(gap.measured, expected[statistic], rtol=1e-4)
        np.testing.assert_allclose(gap.predicted, expected[statistic], atol=0.02)
        assert (gap.predicted != gap.measured).all()


def test_analyses_that_do_not_fit_say_why():
    model, (images, _) = dense_net(), batch()
    examples, labels = {"clean": images, "l2": images}, classes(model, images)
    gated = gated_net()
    for message, call in {
        "gates, and the classifier has none": lambda: analysis.gate_confusion(model, examples),
        "normalization layers": lambda: analysis.branch_statistics(model),
        "same two or more images": lambda: analysis.feature_alignment(gated, {"clean": images}),
        "from 0 to 0": lambda: analysis.feature_alignment(gated, examples, layer=1),
        "some of clean, l2": lambda: analysis.mixture_gap(gated, examples, {"l1": 1}, {"l2": 1}),
        "4 weights that sum to 1": lambda: analysis.with_fixed_gates(gated, [1, 1, 0, 0]),
        "steps": lambda: analysis.domain_examples(model, images, labels, THREAT, steps=0),
        "ThreatModel": lambda: analysis.domain_examples(model, images, labels, {"l2": 1}),
        "l3": lambda: analysis.accuracy_by_radius(model, images, labels, "l3", [0]),
        "keras.Model": lambda: analysis.accuracy_by_steps(len, images, labels, THREAT),
    }.items():
        with pytest.raises(gbn.InputError, match=message):
            call()


def test_a_model_that_always_trains_keeps_its_statistics():
    inputs, norm = keras.Input((1, 3, 1)), layers.BatchNormalization()

    class AlwaysTraining(keras.Layer):
        def __init__(self):
            super().__init__()
            self.norm = norm

        def call(self, features):
            return self.norm(features, training=True)

    model = keras.Model(inputs, AlwaysTraining()(layers.Flatten()(inputs)))
    before = model.get_weights()
    analysis.domain_examples(model, shifted_versions()["linf"], [0] * 20, SWITCH_THREAT, steps=2)
    np.testing.assert_equal(model.get_weights(), before)


def test_an_output_that_is_not_a_number_is_an_error():
    model = linear_classifier(np.full((4, 2), np.nan), np.zeros(2), (2, 2, 1))
    assert (analysis.fourier_sensitivity(model, np.zeros((3, 2, 2, 1)), [0] * 3)[2] == 1).all()
