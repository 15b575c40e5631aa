import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy.linalg import hadamard

import gbn_keras as gbn
from gbn_keras.certificates.proof import Proof
from gbn_keras.layers.lipschitz import Filters, Fold, Patches, Pixels
from gbn_keras.rewriting import Precision, rewrite
from tests.certificates.tools import (
    DUALS,
    closed_form,
    images,
    linear_net,
    randomized,
    shrink_constant,
)
from tests.helpers import ORDERS, dense_net


def check_closed_form(norm):
    (model, gradient), x = linear_net(norm), images()
    found, exact = gbn.certify(model, x)[norm], np.abs(closed_form(norm, gradient, x))
    assert (found <= exact).all()
    np.testing.assert_allclose(found, exact, atol=1e-4)


@pytest.mark.parametrize("norm", DUALS)
def test_a_linear_model_gets_the_closed_form_and_a_smaller_constant_fails(norm, monkeypatch):
    check_closed_form(norm)
    shrink_constant(monkeypatch, norm, 0.99)
    with pytest.raises(AssertionError):
        check_closed_form(norm)


@pytest.mark.parametrize("scale", [0.5, 1.0, 1.7])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Pixels((6, 6), (2, 3)),
        lambda: Patches(5, (2, 3)),
        lambda: Patches(7, (2, 2), averages=True),
        Fold,
    ],
)
def test_each_layers_bounds_are_its_largest_stretch(make, scale):
    """They are attained, so any smaller ones would fail."""
    layer, x = make(), tf.constant(images(12, (4, 6, 6)))
    layer(x)
    layer.set_weights([scale * each for each in randomized(layer, 0.1).get_weights()])
    if isinstance(layer, Fold):  # Some positions are then beyond all planes, and some beyond none.
        x = 10 * (x - 0.5)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    jacobians = tape.batch_jacobian(y, x).numpy().reshape(12, -1, y.shape[-1], 24, 6)
    blocks = np.linalg.norm(jacobians, 2, axis=(2, 4))
    whole = np.linalg.norm(jacobians.reshape(12, -1, 24 * 6), 2, axis=(1, 2))
    bounds = layer.bounds((4, 6, 6))
    assert bounds.l1 == pytest.approx(blocks.sum(1).max(), rel=1e-5)
    assert bounds.l2 == pytest.approx(whole.max(), rel=1e-5)


def test_the_filters_bound_is_the_most_that_one_value_moves_them():
    layer, one_value_each = Filters(2, (2, 3)), np.eye(72).reshape(72, 4, 6, 3)
    layer(one_value_each)
    moved = randomized(layer, 0.1)(one_value_each) - layer(0 * one_value_each)
    most = np.linalg.norm(moved, axis=3).sum((1, 2)).max()
    assert layer.bounds((4, 6, 3)).l1 == pytest.approx(most, rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "threat"),
    [
        ((32, 32, 3), gbn.ThreatModel(2, 0.1, 2 / 255)),
        ((32, 32, 3), gbn.ThreatModel(l1=2, l2=0.5)),
        ((64, 64, 3), gbn.ThreatModel.for_images((64, 64, 3))),
        ((28, 28, 1), gbn.ThreatModel.for_images((28, 28, 1))),
    ],
)
def test_the_network_keeps_the_detail_that_the_l1_radius_leaves_it(shape, threat):
    model = gbn.models.lipschitz_net(shape, 3, threat)
    constants, kernel = Proof.of(model).constants, model.layers[1].kernel.numpy()[0]
    reach = {norm: radius * constants[norm] for norm, radius in threat.radii.items()}
    lengths = np.linalg.norm(kernel, axis=1)
    once_even = reach.pop("l1") * np.sqrt(np.mean(lengths**2)) / lengths.max()
    assert 0.8 < once_even / max(reach.values()) < 1


@pytest.mark.parametrize(
    ("shape", "spread", "threat"),
    [
        ((8, 8, 1), 0, gbn.ThreatModel(l1=1)),
        ((16, 16, 4), 0.01, gbn.ThreatModel(l2=1)),
        ((45, 13, 3), 0.03, None),
    ],
)
def test_random_networks_and_changes_never_pass_their_constants(shape, spread, threat):
    model = randomized(gbn.models.lipschitz_net(shape, 3, threat), spread)
    proof, random = Proof.of(model), np.random.default_rng(0)
    x = tf.constant(random.uniform(-0.2, 1.2, (16, *shape)), "float32")

    def gap(points):
        return tf.tensordot(model(points), [1.0, -1.0, 0.0], 1)

    with tf.GradientTape() as tape:
        tape.watch(x)
        before = gap(x)
    gradient = tape.gradient(before, x).numpy().reshape(16, -1)
    steepest = np.abs(gradient) == np.abs(gradient).max(1, keepdims=True)
    changes = [gradient, np.sign(gradient) / 50, steepest / 2, random.normal(size=gradient.shape)]
    for change in changes:
        moved = np.abs(gap(x + change.reshape(x.shape).astype("float32")) - before)
        for norm, constant in proof.constants.items():
            allowed = proof.slopes[0, 1] * constant * np.linalg.norm(change, ORDERS[norm], axis=1)
            assert (moved <= allowed).all()


def test_rounding_that_changes_answers_is_allowed_for():
    (model, gradient), x = linear_net("linf", offset=2.0**20), images(200)
    exact = closed_form("linf", gradient, x)

    def changes_within(radii):
        moved = x - (np.sign(exact) * radii)[:, None, None, None] * np.sign(gradient)
        return (np.argmax(model(moved), 1) != np.argmax(model(x), 1)).any()

    assert changes_within(0.9 * np.abs(exact))
    assert not changes_within(gbn.certify(model, x)["linf"])


@pytest.mark.parametrize(
    "make", [lambda: Patches(5, (2, 2), True), lambda: Filters(5, (2, 2)), Fold]
)
def test_each_layer_rounds_within_its_bounds(make):
    x, single = 100 * images(1, (4, 4, 6)) - 50, make()
    double = type(single).from_config(single.get_config() | {"dtype": "float64"})
    single(x), double(x)
    double.set_weights(randomized(single, 1.0).get_weights())
    error = np.linalg.norm(single(x).numpy() - double(x).numpy())
    bounds = single.bounds((4, 4, 6))
    assert 0 < error <= bounds.relative * np.linalg.norm(x) + bounds.absolute


@pytest.mark.parametrize("averages", [False, True])
def test_the_bound_on_rounding_covers_sums_that_take_their_positive_terms_first(averages):
    """Each addition can err by a unit of its result, and here the results are largest."""
    layer, x, signs = Patches(64, (2, 2), averages), np.ones(256), np.tile(hadamard(64), (4, 1))
    layer.build((None, 2, 2, 64))
    layer.kernel.assign(signs.reshape(layer.kernel.shape))
    partial_sums = x @ np.maximum(signs, 0) / layer.parts
    error = 2.0**-24 * len(x) * np.linalg.norm(partial_sums)
    assert error <= layer.bounds((2, 2, 64)).relative * np.linalg.norm(x) <= 1.25 * error


def test_a_folds_bound_on_rounding_covers_both_of_its_products():
    layer, kernel, x = Fold(), hadamard(256)[:, :128] / 16, np.ones(256)
    layer.build((None, 1, 1, 256))
    layer.kernel.assign(kernel[None])
    # The first product's error is doubled by the mirror. The second's input may be as long as x.
    first = 2 * 256 * np.linalg.norm(x @ np.maximum(kernel, 0))
    second = 128 * np.linalg.norm(np.sqrt(2) * x[:128] @ np.maximum(2 * kernel.T, 0))
    error = 2.0**-24 * (first + second)
    assert error <= layer.bounds((1, 1, 256)).relative * np.linalg.norm(x) <= 1.25 * error


def test_the_mean_of_pixels_rounds_within_its_bound():
    layer, x = Pixels((6, 6), (3, 3)), images(50, (6, 6, 3)) + np.float32(0.3)
    exact = (x.astype("float64") - 0.5).reshape(50, 2, 3, 2, 3, 3).mean((2, 4))
    errors = np.linalg.norm((layer(x).numpy() - exact).reshape(50, -1), axis=1)
    assert errors.max() <= layer.bounds((6, 6, 3)).absolute <= 40 * errors.max()


@pytest.mark.parametrize("norm", DUALS)
def test_a_radius_leaves_the_allowance_of_the_image_and_of_the_furthest_changed_one(norm):
    (model, gradient), x = linear_net(norm), images()
    proof = Proof.of(model)
    proof = dataclasses.replace(proof, allowances=0.01 * proof.slopes, growths=0.02 * proof.slopes)
    radii = proof.radii(x, model(x).numpy())[:, list(DUALS).index(norm)]
    slope = np.linalg.norm(gradient.ravel(), DUALS[norm])
    left = slope * (np.abs(closed_form(norm, gradient, x)) - radii)
    own = np.linalg.norm((x - 0.5).reshape(len(x), -1), axis=1)
    changed = own + radii * (4 if norm == "linf" else 1)
    needed = proof.slopes[0, 1] * (0.01 + 0.02 * (own + changed))
    assert (radii > 0).sum() > 2
    np.testing.assert_allclose(left[radii > 0], needed[radii > 0], rtol=1e-3)


def test_the_allowance_of_any_image_is_what_each_layers_bounds_add_up_to():
    model, x = linear_net("l2", offset=5.0)[0], np.ones((1, 4, 4, 1), "float32")
    proof, error = Proof.of(model), 0.0
    for layer in model.layers[:-2]:
        bounds = layer.bounds(x.shape[1:])
        error = bounds.l2 * error + bounds.relative * np.linalg.norm(x) + bounds.absolute
        x = layer(x).numpy()
    allowance = proof.allowances[0, 1] + 2 * 2.0 * proof.growths[0, 1]  # White is 2 from grey.
    assert 2 * error * proof.slopes[0, 1] <= allowance <= 4 * error * proof.slopes[0, 1]


def test_the_radii_follow_edited_weights():
    (model, _), x = linear_net("l2"), images()
    before = gbn.certify(model, x)["l2"]
    model.layers[1].kernel.assign(7 * model.layers[1].kernel)  # The boundary stays where it was.
    np.testing.assert_allclose(gbn.certify(gbn.wrap(model), x)["l2"], before, atol=1e-5)
    model.layers[-1].kernel.assign(np.ones((4, 2)))
    assert not gbn.certify(model, x)["l2"].any()


class Louder(Patches):
    def call(self, features):
        return 9 * super().call(features)


def chain(*stack, dtype="float32"):
    return keras.Sequential([keras.Input((4, 4, 1), dtype=dtype), *stack])


def with_weight(model, value):
    model.layers[1].kernel.assign(np.full((1, 4, 4), value))
    return model


def with_call(model):
    model.layers[1].call = lambda features, **_: 9 * Filters.call(model.layers[1], features)
    return model


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: chain(layers.Rescaling(9.0), *m.layers), "added or replaced"),
        (lambda m: chain(*m.layers, layers.Softmax()), "added or replaced"),
        (lambda m: chain(*m.layers[1:]), "added or replaced"),
        (lambda m: chain(m.layers[0], Louder(4, (2, 2)), *m.layers[2:]), "added or replaced"),
        (lambda m: chain(*m.layers[:2], Filters(4), *m.layers[2:]), "added or replaced"),
        (with_call, "added or replaced"),
        (lambda m: chain(*m.layers[:-1], layers.Dense(2, "relu")), "no plain layer"),
        (lambda m: keras.Model(m.inputs[0], 9 * m.outputs[0]), "part of another model"),
        (lambda m: chain(*m.layers, dtype="float16"), "computes in float16"),
        (lambda m: rewrite(m, [Precision("mixed_bfloat16")]), "computes in mixed_bfloat16"),
        (lambda m: m.layers[-1].quantize("int8") or m, "computes in int8"),
        (lambda m: with_weight(m, np.nan), "not numbers"),
        (lambda m: with_weight(m, 9e11), "overflow"),
        (lambda m: gbn.wrap(m, std=0.1), "preprocessed"),
        (lambda m: dense_net(), "has no proof, .*--method certified"),
        (lambda m: lambda x: m(x), "has no proof, .*--method certified"),
    ],
)
def test_what_the_proof_does_not_cover_is_refused(change, cause):
    with pytest.raises(gbn.InputError, match=cause):
        gbn.certify(change(linear_net("l2")[0]), images())


def test_a_global_mixed_policy_leaves_the_network_exact():
    x, exact = images(4, (8, 8, 1)), gbn.models.lipschitz_net((8, 8, 1), 3)
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = gbn.models.lipschitz_net((8, 8, 1), 3)
    model.set_weights(exact.get_weights())
    np.testing.assert_array_equal(gbn.certify(model, x)["l2"], gbn.certify(exact, x)["l2"])
