"""One training step of each `published-*` recipe, against the same step written in NumPy.

The images have four pixels, far from 0 and 1. That is fewer than an l1 step of PGD ever moves, so
nothing is random but the starting noise, which is fixed here.
"""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import special

import gbn_keras as gbn
from gbn_keras.threat import L1, L2
from tests.helpers import ORDERS
from training.recipes import read_recipe
from training.runs.assembly import make_method

RADII = {"l1": 0.3, "l2": 0.17, "linf": 0.09}
SIZES = {"l1": 0.2, "l2": 0.12, "linf": 0.07}
NOISE = np.array([1.0, -2.0, 0.5, 1.5])
RATE, STEPS, COUNT = 0.5, 4, 48
RANDOM = np.random.default_rng(3)
# Steep enough that steps overshoot, so that the last one is not always the best.
FIRST, SECOND = RANDOM.normal(0, 5, (4, 6)), RANDOM.normal(0, 0.7, (6, 3))
IMAGES = RANDOM.uniform(0.35, 0.65, (COUNT, 4))


def hidden(x):
    return np.tanh((x - 0.5) @ FIRST)


def shares(x):
    return special.softmax(hidden(x) @ SECOND, axis=1)


LABELS = shares(IMAGES).argmax(1)
TARGETS = np.eye(3)[LABELS]


def loss(x):
    return -np.log((shares(x) * TARGETS).sum(1))


def is_right(x):
    return shares(x).argmax(1) == LABELS


def inner_slope(x, logit_slope):
    return logit_slope @ SECOND.T * (1 - hidden(x) ** 2)


def slope(x):
    return inner_slope(x, shares(x) - TARGETS) @ FIRST.T


def weights_after(*terms):
    """Each term is a batch, and the slope of the loss in its logits."""
    first = sum((x - 0.5).T @ inner_slope(x, each) for x, each in terms)
    second = sum(hidden(x).T @ each for x, each in terms)
    return np.concatenate([(FIRST - RATE * first).ravel(), (SECOND - RATE * second).ravel()])


def after_cross_entropy(*batches):
    return weights_after(*((x, (shares(x) - TARGETS) / COUNT / len(batches)) for x in batches))


def unit(rows, norm):
    return rows / np.linalg.norm(rows, ORDERS[norm], axis=-1, keepdims=True)


def projected(x, norm):
    change, radius = x - IMAGES, RADII[norm]
    if norm == "linf":
        return IMAGES + change.clip(-radius, radius)
    if norm == "l2":
        return IMAGES + change * np.minimum(1, radius / np.linalg.norm(change, axis=1))[:, None]
    sizes = np.sort(abs(change))[:, ::-1]
    cut = ((sizes.cumsum(1) - radius) / np.arange(1, 5)).max(1).clip(0)[:, None]
    return IMAGES + np.sign(change) * (abs(change) - cut).clip(0)


def stepped(x, norm):
    direction = slope(x) if norm == "l2" else np.sign(slope(x))
    return projected(x + SIZES[norm] * unit(direction, norm), norm)


def pgd(norm, from_noise=False):
    x = IMAGES + (from_noise or norm == "l2") * RADII[norm] * unit(NOISE, norm)
    for _ in range(STEPS):
        x = np.where(is_right(x)[:, None], stepped(x, norm), x)
    return x


def highest(candidates):
    winners = np.argmax([loss(x) for x in candidates], axis=0)
    assert len(set(winners)) > 1
    return np.array(candidates)[winners, np.arange(COUNT)]


def one_apgd_step(norm):
    """From the clean image. In l1 it moves the top 5% of the pixels, and at least one."""
    direction = np.sign(slope(IMAGES))
    if norm == "l1":
        direction *= np.eye(4)[abs(slope(IMAGES)).argmax(1)]
    x = IMAGES + RADII[norm] * direction
    return np.where((loss(x) > loss(IMAGES))[:, None], x, IMAGES)


@pytest.fixture(autouse=True)
def fixed_noise(monkeypatch):
    for name, norm in {"l1": L1, "l2": L2}.items():
        noise = ops.convert_to_tensor(unit(NOISE, name), "float32")
        monkeypatch.setattr(norm, "sample", lambda x, radius, _, noise=noise: x + radius * noise)


def trained(name, errors=None, **changes):
    method = make_method(read_recipe(f"published-{name}"))
    changes = {"steps": STEPS, "step_sizes": SIZES, "schedule": "constant", **changes}
    stack = [layers.Dense(6, "tanh", use_bias=False), layers.Dense(3, use_bias=False)]
    classifier = keras.Sequential(
        [keras.Input((2, 2, 1)), layers.Rescaling(1, -0.5), layers.Flatten(), *stack]
    )
    classifier.set_weights([FIRST, SECOND])
    threat = gbn.ThreatModel(**RADII)
    model = gbn.AdversarialModel(classifier, threat, dataclasses.replace(method, **changes), seed=0)
    model.compile(keras.optimizers.SGD(RATE))
    if errors:
        model.memory.errors.assign(errors)
        model.memory.seen.assign([1e6, 1e6])
    model.fit(IMAGES.reshape(-1, 2, 2, 1).astype("float32"), LABELS, COUNT, verbose=0)
    return model


def assert_weights(model, expected):
    found = np.concatenate([each.ravel() for each in model.classifier.get_weights()])
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_msd_trains_on_its_highest_step():
    points = [IMAGES]
    for _ in range(STEPS):
        points.append(highest([stepped(points[-1], norm) for norm in RADII]))
    assert_weights(trained("msd"), after_cross_entropy(highest(points[1:])))


def test_avg_has_no_clean_term():
    assert_weights(trained("avg"), after_cross_entropy(*map(pgd, RADII)))


def test_max_restarts_in_l1_and_has_no_clean_term():
    first, again = pgd("l1"), pgd("l1", from_noise=True)
    assert (is_right(first) & ~is_right(again)).any()
    sparse = np.where(is_right(again)[:, None], first, again)
    assert_weights(trained("max"), after_cross_entropy(highest([sparse, pgd("l2"), pgd("linf")])))


@pytest.mark.parametrize(("norm", "errors"), [("l1", [1e6, 0]), ("linf", [0, 1e6])])
def test_eat_starts_at_the_image_and_counts_errors_across_epochs(norm, errors):
    model, found = trained("eat", errors, steps=1), one_apgd_step(norm)
    assert_weights(model, after_cross_entropy(found))
    assert model.memory.errors.numpy().sum() == 1e6 + (~is_right(found)).sum()


def test_ramp_pairs_with_a_weight_of_five_and_blends_in_a_clean_step():
    sparse, dense = one_apgd_step("l1"), one_apgd_step("linf")
    p, q, survives = shares(dense), shares(sparse), is_right(dense)[:, None]
    assert 0 < survives.mean() < 1
    is_sparse, pairing = (loss(sparse) > loss(dense))[:, None], 5 * survives / survives.sum()
    drift = np.log(p / q) - special.rel_entr(p, q).sum(1, keepdims=True)
    adversarial = weights_after(
        (sparse, is_sparse * (q - TARGETS) / COUNT + pairing * (q - p)),
        (dense, ~is_sparse * (p - TARGETS) / COUNT + pairing * p * drift),
    )
    start, blended = np.concatenate([FIRST.ravel(), SECOND.ravel()]), []
    for part in (slice(FIRST.size), slice(FIRST.size, None)):
        a, c = (adversarial - start)[part], (after_cross_entropy(IMAGES) - start)[part]
        blended.append(start[part] + a / 2 + max(0, unit(a, "l2") @ unit(c, "l2")) * c / 2)
    assert_weights(trained("ramp", steps=1, projection=True), np.concatenate(blended))
