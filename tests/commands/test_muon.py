import keras
import numpy as np
import pytest

from training.recipes import Recipe
from training.runs.assembly import make_optimizer


def after(optimizer, gradients, start=0.0):
    variable = keras.Variable(np.full(gradients[0].shape, start, "float32"))
    for gradient in gradients:
        optimizer.apply([keras.ops.convert_to_tensor(gradient, "float32")], [variable])
    return variable.numpy()


def muon(**keys):
    return make_optimizer(Recipe(optimizer="muon", learning_rate=0.01, **keys))


@pytest.mark.parametrize("shape", [(3, 3, 16, 8), (1, 1, 8, 32), (3, 3, 8, 1)])
def test_a_kernel_moves_as_its_matrix_does_under_kerass_muon(shape):
    gradients = np.random.default_rng(0).normal(size=(3, *shape))
    peer = keras.optimizers.Muon(0.01, momentum=0.9, weight_decay=0.5)
    expected = after(peer, gradients.reshape(3, -1, shape[-1]), start=1.0)
    found = after(muon(weight_decay=0.5), gradients, start=1.0)
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=2e-6)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_step_is_nearly_orthogonal_at_any_scale_and_conditioning(scale):
    random = np.random.default_rng(0)
    left, _, right = np.linalg.svd(random.normal(size=(144, 16)), full_matrices=False)
    gradient = scale * (left * np.geomspace(1, 0.01, 16)) @ right
    step = after(muon(), [gradient.reshape(3, 3, 16, 16)]).reshape(144, 16) / (-0.01 * 0.2 * 12)
    values = left.T @ step @ right.T
    assert np.all((np.diag(values) > 0.68) & (np.diag(values) < 1.21))
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=0.01)


def test_a_kernel_without_a_gradient_stays():
    np.testing.assert_array_equal(after(muon(), np.zeros((2, 3, 3, 4, 4)), start=1.0), 1)


@pytest.mark.parametrize("shape", [(5,), (5, 3)])
def test_other_weights_follow_adam(shape):
    gradients = np.random.default_rng(0).normal(size=(3, *shape))
    expected = after(keras.optimizers.Adam(0.01), gradients)
    np.testing.assert_array_equal(after(muon(), gradients), expected)
