import dataclasses
import functools
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from cleverhans.tf2.attacks.momentum_iterative_method import momentum_iterative_method
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent
from keras import layers, ops

import gbn_keras as gbn
from gbn_keras import attacks
from gbn_keras.calling.wrapped import classifier_of
from tests.helpers import ORDERS, SHAPE, THREAT, batch, classes, dense_net, lengths, switch_model
from tests.linear import largest_gain, linear_classifier, linear_problem

NORMS = list(ORDERS)


@pytest.fixture(scope="module")
def linear():
    """The norms' models are alike, so they share one."""
    problems = {norm: linear_problem(norm, 8) for norm in NORMS}
    return {norm: (problems["l1"][0], *rest) for norm, (_, *rest) in problems.items()}


# A wrapped model keeps its traces from one attack to the next.
kept = functools.cache(gbn.wrap)


@pytest.fixture(scope="module")
def net():
    model, (images, _) = dense_net(), batch(16)
    return gbn.wrap(model), images, classes(model, images)


def assert_feasible(attack, found, images):
    assert found.shape == images.shape and found.dtype == np.float32
    assert found.min() >= 0 and found.max() <= 1
    assert (lengths(attack.norm, found, images) <= attack.radius).all()


def share_of_optimum(attack, model, images, labels):
    found = attack(kept(model), images, labels)
    assert_feasible(attack, found, images)
    weights = model.get_weights()[0][:, 1] * (1 - 2 * labels[:, None])
    flat = images.reshape(len(images), -1)
    optima = [
        largest_gain(*case, attack.norm, attack.radius) for case in zip(weights, flat, strict=True)
    ]
    return (weights * (found.reshape(flat.shape) - flat)).sum(1) / optima


@pytest.mark.parametrize("norm", NORMS)
def test_pgd_reaches_the_closed_form_optimum(linear, norm):
    model, data, radius = linear[norm]
    assert share_of_optimum(attacks.PGD(norm, radius), model, *data).min() > 0.9999
    # With a step size of the user's, the steps alone must get there.
    stepping = attacks.PGD(norm, radius, steps=100, step_size=radius / 10)
    shares = share_of_optimum(stepping, model, *data)
    # In l1 the steps are random, and the worst of eight images gets 0.87 to 0.93 by the seed.
    assert shares.mean() > 0.91 and shares.min() > (0.85 if norm == "l1" else 0.999)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("kind", [attacks.APGD, attacks.TargetedAPGD, attacks.FAB, attacks.FMN])
def test_white_box_attacks_break_all_just_outside_and_none_inside(linear, norm, kind):
    model, (images, labels), distance = linear[norm]
    outside = 1.1 if norm == "l1" and kind is not attacks.FAB else 1.01
    for share in (0.999, outside):
        attack = kind(norm, share * distance)
        found = attack(kept(model), images, labels)
        assert_feasible(attack, found, images)
        assert ((classes(model, found) == labels) == (share < 1)).all()


@pytest.mark.parametrize(
    ("attack", "beyond"),
    [
        (attacks.Square("linf", 0, queries=3000), 1.02),
        (attacks.Square("l2", 0, queries=3000), 1.3),
        (attacks.Square("l1", 0, queries=3000), 1.6),
        (attacks.FGSM("linf", 0), 1.01),
        (attacks.MIFGSM("l2", 0), 1.3),
        (attacks.CarliniWagner("l2", 0, steps=600, searches=5, step_size=0.05), 1.1),
        (attacks.CarliniWagner("linf", 0, steps=600, searches=3, step_size=0.05), 1.1),
        (attacks.SPSA("linf", 0, steps=60, samples=256), 1.1),
        (attacks.NAttack("linf", 0, steps=200, samples=64, step_size=0.05), 1.15),
        (attacks.Boundary("l2", 0, steps=3000), 1.15),
    ],
    ids=lambda value: f"{type(value).__name__}-{getattr(value, 'norm', '')}",
)
def test_other_attacks_come_near_the_known_distance(linear, attack, beyond):
    model, (images, labels), distance = linear[attack.norm]
    attack = dataclasses.replace(attack, radius=beyond * distance)
    found = attack(kept(model), images, labels)
    assert_feasible(attack, found, images)
    assert (classes(model, found) != labels).all()


@pytest.fixture(scope="module")
def flat(linear):
    model = linear["l1"][0]
    limit = min(float(np.abs(model(data[0])[:, 1]).min()) for _, data, _ in linear.values()) / 4
    return keras.Sequential([model, layers.Lambda(lambda z: ops.clip(z, -limit, limit))])


@pytest.mark.parametrize("norm", NORMS)
def test_fmn_breaks_a_model_that_is_flat_around_each_image(linear, flat, norm):
    _, (images, labels), distance = linear[norm]

    def robust(kind):
        return (
            classes(flat, kind(norm, 1.2 * distance)(kept(flat), images, labels)) == labels
        ).sum()

    assert (robust(attacks.FAB), robust(attacks.FMN)) == (8, 0)


@pytest.mark.skipif(attacks.BrendelBethge.unavailable() is not None, reason="needs foolbox")
@pytest.mark.slow
def test_brendel_bethge_comes_near_the_known_distance(linear):
    model, (images, labels), distance = linear["l1"]
    attack = attacks.BrendelBethge("l1", 1.05 * distance, steps=200, step_size=0.01)
    found = attack(kept(model), images, labels)
    assert_feasible(attack, found, images)
    assert (classes(model, found) != labels).all()


def test_gaussian_noise_has_the_radius_after_clipping(net):
    found = attacks.GaussianNoise("l2", 0.3)(*net)
    np.testing.assert_allclose(lengths("l2", found, net[1]), 0.3, rtol=1e-4)


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_pgd_agrees_with_cleverhans(net, norm):
    model, images, labels = net
    radius = THREAT.radii[norm] / 2
    ours = attacks.PGD(norm, radius, steps=10, step_size=radius / 10, random_start=False)

    def theirs(images):
        return projected_gradient_descent(
            model, tf.constant(images), radius, radius / 10, 10, ORDERS[norm],
            clip_min=0.0, clip_max=1.0, y=labels, sanity_checks=False,
        )  # fmt: skip

    # Away from the box the two take the same steps.
    inner = 0.3 + 0.4 * images
    is_same_class = classes(model, inner) == labels
    difference = np.abs(ours(model, inner, labels) - theirs(inner)).max((1, 2, 3))
    assert np.median(difference[is_same_class]) < 1e-5

    def loss(found):
        return np.mean(ops.sparse_categorical_crossentropy(labels, model(found), from_logits=True))

    assert loss(ours(model, images, labels)) >= loss(theirs(images)) - 1e-3


def test_mi_fgsm_equals_cleverhans_and_ignores_confidence():
    kernel = np.random.default_rng(0).normal(size=(20, 2))
    mild, confident = (linear_classifier(scale * kernel, np.zeros(2), SHAPE) for scale in (1, 1e3))
    images, _ = batch()
    labels = classes(mild, images)
    expected = momentum_iterative_method(
        mild, tf.constant(images), 0.1, 0.01, 10, np.inf, 0.0, 1.0, labels, sanity_checks=False
    )
    for model in (mild, confident):
        np.testing.assert_allclose(
            attacks.MIFGSM("linf", 0.1)(model, images, labels), expected, atol=1e-6
        )


@functools.cache
def with_a_tiny_gradient():
    kernel = 1e-10 * np.random.default_rng(0).normal(size=(400, 2))
    return linear_classifier(kernel, np.array([1.0, 0.0]), (20, 20, 1))


@pytest.mark.parametrize("norm", NORMS)
def test_default_steps_reach_the_surface_even_with_a_tiny_gradient(norm):
    model = with_a_tiny_gradient()
    images, labels = np.full((4, 20, 20, 1), 0.5, "float32"), np.zeros(4, int)
    for radius in {"l1": (0.01, 100), "l2": (0.01, 5), "linf": (0.001, 0.4)}[norm]:
        found = attacks.PGD(norm, radius)(kept(model), images, labels)
        np.testing.assert_allclose(lengths(norm, found, images), radius, rtol=1e-3)


def test_nan_and_zero_gradients_leave_the_output_finite():
    images, labels = batch()
    for function in (ops.sqrt, ops.round):
        model = keras.Sequential([keras.Input(SHAPE), layers.Lambda(function), dense_net()])
        for attack in (attacks.PGD("l1", 1, steps=3), attacks.FAB("l2", 0.4, steps=3)):
            assert_feasible(attack, attack(kept(model), images, labels), images)


def test_the_iterate_that_fooled_is_returned():
    def wrong_near_six_tenths(x):
        return ops.concatenate([0 * x, 0.01 - ops.abs(x - 0.6)], axis=1)

    model = keras.Sequential(
        [keras.Input((1, 1, 1)), layers.Flatten(), layers.Lambda(wrong_near_six_tenths)]
    )
    # The steps visit 0.5, 0.598 and 0.696.
    attack = attacks.PGD("linf", 0.3, steps=2, step_size=0.098, random_start=False)
    found = attack(model, np.full((1, 1, 1, 1), 0.5, "float32"), [0])
    assert found.item() == pytest.approx(0.598)


@pytest.mark.parametrize(
    "attack",
    [attacks.APGD("l2", 0.3, steps=20, random_start=False), attacks.FAB("l1", 1, steps=10)],
)
def test_an_image_fares_the_same_alone_and_in_a_batch(net, attack):
    model, images, labels = net
    alone = [attack(model, images[row : row + 1], labels[row : row + 1]) for row in range(6)]
    np.testing.assert_allclose(np.concatenate(alone), attack(*net)[:6], atol=2e-3)


def test_seeds_repeat_and_restarts_only_help(net):
    model, _, labels = net
    weak = attacks.PGD("linf", 0.2, steps=1, step_size=1e-3)
    assert (weak(*net) == weak(*net)).all()
    assert (weak(*net) != dataclasses.replace(weak, seed=1)(*net)).any()
    once, often = (
        classes(model, dataclasses.replace(weak, restarts=n)(*net)) != labels for n in (1, 30)
    )
    assert (often >= once).all() and often.sum() > once.sum()


def test_broken_examples_are_no_longer_queried():
    queried = []

    def predict(images):
        queried.append(len(images))
        return np.stack([np.full(len(images), 0.5), images[:, 0, 0, 0]], axis=1)

    images = np.full((64, 3, 3, 1), 0.45, "float32")
    images[:2] = 0
    found = attacks.Square("linf", 0.1, queries=500)(
        gbn.BlackBox(predict), images, np.zeros(64, int)
    )
    assert (found[2:, 0, 0, 0] > 0.5).all()
    assert sum(queried) < 64 * 500 / 5


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 3), (9, 3, 1)])
def test_square_takes_tiny_and_oblong_images(shape):
    model = keras.Sequential([keras.Input(shape), layers.Flatten(), layers.Dense(2)])
    images, _ = batch(1, shape)
    for norm in ("l2", "linf"):
        attack = attacks.Square(norm, 0.05, queries=20)
        found = attack(kept(model), images, classes(model, images))
        assert_feasible(attack, found, images)


def test_traces_stay_bounded_and_die_with_the_model():
    model, (images, labels) = dense_net(), batch(40)
    wrapped = gbn.wrap(model)
    for call in range(0, 40, 3):
        count = 1 + call
        attacks.PGD("linf", 0.01 + call / 1000, steps=2, seed=call)(
            wrapped, images[:count], labels[:count]
        )
    assert len(classifier_of(wrapped, images, reuse=True).traces) == 2
    reference = weakref.ref(model)
    del model, wrapped
    gc.collect()
    assert reference() is None


def test_an_attack_follows_weights_that_change(linear):
    model, data, radius = linear_problem("linf", 4)
    attack = attacks.PGD("linf", radius, steps=2)
    attack(kept(model), *data)
    model.set_weights([-weight for weight in model.get_weights()])
    assert share_of_optimum(attack, model, *data).min() > 0.9999


@pytest.mark.parametrize("gating", ["soft", "hard"])
def test_gate_aware_attacks_move_a_gate_that_hides_its_gradient(gating):
    model, images, labels = switch_model(gating, sharpness=100)

    def robust(kind, **options):
        found = kind("linf", 0.1, steps=10, random_start=False, **options)(
            kept(model), images, labels
        )
        return (classes(model, found) == labels).sum()

    assert robust(attacks.APGD) == robust(attacks.ForcedBranch) == 8
    assert robust(attacks.Steering) == robust(attacks.Steering, forced=False) == 0
    assert robust(attacks.GateFooling) == robust(attacks.SoftGates) == 0
    assert robust(attacks.TargetedSoftGates) == 0


def test_fmn_through_soft_gates_finds_the_known_distance_to_a_hard_gate():
    model, images, labels = switch_model("hard", sharpness=100)
    # The only start lies off the shortest path, which moves the first pixel by 0.095.
    images[-1, 0, :, 0], labels[-1] = (1.0, 0.9), 1

    def robust(kind, radius):
        return (classes(model, kind("l1", radius)(kept(model), images, labels))[:-1] == 0).sum()

    assert robust(attacks.FMN, 0.11) == robust(attacks.SoftGatesFMN, 0.094) == 7
    assert robust(attacks.SoftGatesFMN, 0.11) == 0


def test_forced_branch_reaches_each_branch():
    """Branch 1 alone has a gradient; the real model, in branch 0, has a cliff in the same place."""
    norm = gbn.GatedBatchNormalization(2, gate=None)
    images = keras.Input((1, 1, 1))
    flat = layers.Flatten()(images)
    smooth = norm([flat, ops.concatenate([flat * 0 + 1, flat * 0], axis=1)])
    norm.gamma.assign([[0], [1]])
    model = keras.Model(images, ops.concatenate([flat * 0 + 0.5, smooth + ops.round(flat)], axis=1))
    clean, labels = np.full((2, 1, 1, 1), 0.45, "float32"), np.zeros(2, int)
    for kind, expected in ((attacks.APGD, 0), (attacks.ForcedBranch, 1)):
        found = kind("linf", 0.1, steps=3, random_start=False)(kept(model), clean, labels)
        assert (classes(model, found) == expected).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: attacks.PGD("linf", 8), "8/255"),
        (lambda: attacks.PGD("l3", 1), "l1, l2, linf"),
        (lambda: attacks.PGD("l2", 1, steps=0), "steps"),
        (lambda: attacks.Boundary("l1", 1), "l2"),
        (lambda: attacks.FAB("l1", 1, gradient="straight"), "straight-through"),
        (
            lambda: attacks.APGD("l1", 1, gradient="surrogate")(dense_net(), *batch()),
            "no surrogate",
        ),
        (lambda: attacks.SoftGates("l1", 1, gradient="surrogate"), "Leave out `gradient`"),
        (lambda: attacks.TargetedAPGD("l1", 1, loss=lambda z, y: z[:, 0]), "takes no `loss`"),
        (lambda: attacks.ShrinkingPGD("l1", 1, start="other"), "other-class"),
        (lambda: attacks.ShrinkingPGD("l1", 1, ranks=(-1,)), "ranks"),
        (lambda: attacks.ShrinkingPGD("l1", 1, start_radius=0.1), "in radii"),
        (lambda: attacks.GateEvasion("l2", 1, branch=7)(*switch_model()), "from 0 to 1"),
        (lambda: attacks.Steering("l2", 1)(dense_net(), *batch()), "gated layers"),
        (lambda: gbn.ThreatModel(), "needs a radius"),
        (lambda: gbn.ThreatModel(linf=8), "8/255"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(gbn.InputError, match=message):
        make()


def test_evasion_slips_under_a_gate_that_sends_noise_to_a_safe_branch():
    """Branch 0 falls if the first pixel drops. The others help a little, and alert the gate."""
    noise = layers.Lambda(lambda x: ops.sum(ops.abs(x[:, 1:] - 0.5), axis=1, keepdims=True))
    gate = keras.Sequential([noise, layers.Dense(2)])
    norm, head = gbn.GatedBatchNormalization(2, gate=gate, gating="hard"), layers.Dense(2)
    model = keras.Sequential([keras.Input((1, 9, 1)), layers.Flatten(), norm, head])
    gate.set_weights([np.array([[0, 100]]), np.array([0, -15])])
    norm.gamma.assign([[1] * 9, [0] * 9])
    norm.beta.assign([[0] * 9, [0.5] * 9])
    head.set_weights([np.array([[1, 0]] + [[0.001, 0]] * 8), np.array([0, 0.45])])
    images, labels = np.full((8, 1, 9, 1), 0.5, "float32"), np.zeros(8, "int32")

    def robust(attack):
        return (classes(model, attack(kept(model), images, labels)) == labels).sum()

    assert robust(attacks.APGD("linf", 0.1)) == 8
    assert robust(attacks.GateEvasion("linf", 0.1, gate_weight=0.0)) == 8
    assert robust(attacks.GateEvasion("linf", 0.1, branch=0)) == 8
    assert robust(attacks.GateEvasion("linf", 0.1)) == 0
