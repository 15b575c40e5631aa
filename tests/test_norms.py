"""Seeded property tests of the geometry, against SciPy's solvers."""

import numpy as np
import pytest
from scipy import optimize

import gbn_keras as gbn
from gbn_keras import backend
from gbn_keras.threat import NORMS
from tests.helpers import ORDERS, lengths
from tests.linear import largest_gain

pytestmark = pytest.mark.parametrize("norm", NORMS)


def cases(norm, count=64, pixels=12):
    random = np.random.default_rng(0)
    center = random.uniform(-0.3, 1.3, (count, pixels)).clip(0, 1)
    point = center + random.normal(size=center.shape) * 10 ** random.uniform(-2, 1, (count, 1))
    radius = 10 ** random.uniform(-2, 0 if norm == "linf" else 0.7, (count, 1))
    return (values.astype("float32") for values in (center, point, radius))


def test_projection_is_feasible_and_idempotent(norm):
    center, point, radius = cases(norm)
    projected = np.array(NORMS[norm].project(point, center, radius))
    assert projected.min() >= 0 and projected.max() <= 1
    assert (lengths(norm, projected, center) <= radius[:, 0] + 2e-6).all()
    np.testing.assert_allclose(NORMS[norm].project(projected, center, radius), projected, atol=2e-6)


def test_projection_is_the_nearest_point(norm):
    """p is nearest to u in a convex set exactly if <u - p, z - p> <= 0 for every z in it."""
    center, point, radius = cases(norm)
    projected = np.array(NORMS[norm].project(point, center, radius))
    for image, start, end, (size,) in zip(center, point, projected, radius, strict=True):
        normal = (start - end).astype("float64")
        gap = largest_gain(normal, image, norm, size) - normal @ (end - image)
        assert gap <= 2e-5 * max(1, np.abs(normal).max())


def test_best_point_reaches_the_linear_optimum(norm):
    center, gradient, radius = cases(norm)
    best = np.array(NORMS[norm].best_point(gradient * 1e-20, center, radius))
    optima = [
        largest_gain(*case[:2], norm, case[2][0])
        for case in zip(gradient, center, radius, strict=True)
    ]
    np.testing.assert_allclose((gradient * (best - center)).sum(1), optima, rtol=1e-4, atol=1e-6)
    assert (lengths(norm, best, center) <= radius[:, 0] + 1e-5).all()


def test_shortest_step_has_the_least_length_for_its_gain(norm):
    center, gradient, _ = cases(norm, count=16)
    gradient = gradient - center
    most = np.array([largest_gain(*case, "linf", 1) for case in zip(gradient, center, strict=True)])
    gain = (most * np.linspace(0.05, 0.9, 16))[:, None].astype("float32")
    step = np.array(NORMS[norm].shortest_step(gradient, center, gain))
    np.testing.assert_allclose((step * gradient).sum(1), gain[:, 0], rtol=1e-4)
    for weights, image, (goal,), found in zip(gradient, center, gain, step, strict=True):
        least = optimize.brentq(
            lambda size, w=weights, x=image, goal=goal: largest_gain(w, x, norm, size) - goal, 0, 12
        )
        assert np.linalg.norm(found, ORDERS[norm]) == pytest.approx(least, rel=1e-3)


def test_any_usable_gradient_gives_a_full_step(norm):
    point = np.array([[0, 1, 0.5, 0.5, 0]] * 3, "float32")
    gradient = np.array([[-9, 9, 3, -2, 1]], "float32") * np.float32([[1], [1e-30], [0]])
    step = np.array(NORMS[norm].direction(gradient, point, np.full((3, 1), 3, "float32")))
    np.testing.assert_allclose(np.linalg.norm(step, ORDERS[norm], axis=1), [1, 1, 0], atol=1e-6)
    if norm == "l1":
        # The first two are blocked; the last is at 0 too, but may move.
        np.testing.assert_allclose(step[0], np.array([0, 0, 1, -1, 1]) / 3)


def test_samples_are_feasible_and_follow_the_seed(norm):
    center, _, radius = cases(norm)
    first, again, other = (
        np.array(NORMS[norm].sample(center, radius, backend.fold_seed(0, number)))
        for number in (0, 0, 1)
    )
    assert first.min() >= 0 and first.max() <= 1
    assert (lengths(norm, first, center) <= radius[:, 0] + 2e-6).all()
    assert (first == again).all() and (first != other).any()


def test_a_negative_radius_is_refused(norm):
    with pytest.raises(ValueError, match="8/255"):
        gbn.ThreatModel(**{norm: -1})
