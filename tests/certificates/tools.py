import keras
import numpy as np
from keras import layers

from gbn_keras.certificates import proof
from gbn_keras.layers.lipschitz import Filters, Patches, Pixels

DUALS = {"l1": np.inf, "l2": 2, "linf": 1}
# The last layers with which the bounds in these norms are attained.
HEADS = {"l1": [1, 0, 0, 0], "l2": [0.3, -2, 1, 0.5], "linf": [1, -1, 1, 1]}


def images(count=6, shape=(4, 4, 1)):
    return np.random.default_rng(0).uniform(0.3, 0.7, (count, *shape)).astype("float32")


def linear_net(norm, offset=0.0):
    """Two classes, and the gradient of their gap. `offset` is added and taken off again."""
    body = [Pixels((4, 4)), Filters(4, (2, 2)), Patches(4, (2, 2), averages=True)]
    model = keras.Sequential([keras.Input((4, 4, 1)), *body, layers.Flatten(), layers.Dense(2)])
    head, eye = np.array(HEADS[norm], "float32"), np.eye(4)
    first = [3 * eye[None], np.full((2, 2, 4), offset)]
    second = [np.stack([eye] * 4), np.full((1, 1, 4), -offset)]
    model.set_weights([*first, *second, np.stack([0 * head, head], 1), np.zeros(2)])
    return model, 0.75 * np.tile(head.reshape(2, 2), (2, 2)).reshape(4, 4, 1)


def closed_form(norm, gradient, x):
    """The signed distance from each image to a `linear_net`'s boundary."""
    gaps = ((x.astype("float64") - 0.5) * gradient).sum((1, 2, 3))
    return gaps / np.linalg.norm(gradient.ravel(), DUALS[norm])


def shrink_constant(monkeypatch, norm, factor):
    true = proof.constants_of
    monkeypatch.setattr(
        proof, "constants_of", lambda *given: true(*given) | {norm: factor * true(*given)[norm]}
    )


def randomized(model, spread=0.05, seed=0):
    """With weights that are no longer orthonormal."""
    random = np.random.default_rng(seed)
    model.set_weights([w + random.normal(0, spread, w.shape) for w in model.get_weights()])
    return model
