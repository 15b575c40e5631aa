"""A classifier is a value: it is traced once, and never stands for a model that has changed."""

import dataclasses
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gbn_keras as gbn
from gbn_core.output_type import guess_returns
from gbn_keras import gradients
from gbn_keras.calling.wrapped import classifier_in_training, classifier_of
from gbn_keras.methods.training_classifier import TrainingClassifier
from tests.calling.tools import (
    IMAGES,
    KERNEL,
    LABELS,
    LOGITS,
    SHAPE,
    exact_survivors,
    linear,
    survivors,
)

POINTS = IMAGES.reshape(len(IMAGES), -1)


def first_logit(logits, gates, data):
    return logits[:, 0]


def ascent(model, kind=gradients.Exact(), count=8):  # noqa: B008
    classifier = classifier_of(model, IMAGES, batch_size=count, reuse=True)
    return kind(classifier, first_logit, POINTS[:count], LABELS[:count])


class Scaling(keras.Layer):
    def __init__(self, on_trace=lambda: None):
        super().__init__()
        self.factor, self.on_trace = 1.0, on_trace

    def call(self, x):
        if tf.is_symbolic_tensor(x):
            self.on_trace()
        return self.factor * x


def test_options_give_a_new_value():
    classifier = classifier_of(linear(), IMAGES)
    with pytest.raises(dataclasses.FrozenInstanceError):
        classifier.votes = 3
    changed = classifier.replace(votes=3, is_eight_bit=True)
    assert (classifier.votes, classifier.allowed(0.1)) == (1, 0.1)
    assert changed.votes == 3 and changed.allowed(0.1) > 0.1
    with pytest.raises(gbn.InputError, match="surrogate has 2 classes"):
        classifier.replace(surrogate=classifier_of(linear(kernel=KERNEL[:, :2]), IMAGES))


def test_a_wrapped_model_is_traced_once_for_each_kind():
    traces = []
    wrapped = gbn.wrap(linear(last=Scaling(lambda: traces.append(1))))
    classifier_of(wrapped, IMAGES, reuse=True)
    traces.clear()
    for count, softness in ((8, 0.1), (3, 0.5)):
        softened = gradients.SoftenedActivations(softness)
        for kind in (gradients.Exact(), softened, gradients.Averaged(softened, 2)):
            ascent(wrapped, kind, count)
    assert len(traces) == 2


def test_a_wrapped_model_follows_new_weights_and_settings():
    norm, scaling = layers.BatchNormalization(epsilon=1e-9), Scaling()
    stack = [layers.Conv2D(3, (6, 5)), norm, layers.Flatten(), scaling]
    wrapped = gbn.wrap(keras.Sequential([keras.Input(SHAPE), *stack]))

    def is_scaled_by(factor):
        found = ascent(wrapped)
        np.testing.assert_allclose(found.logits, factor * LOGITS[:8], atol=1e-4)
        np.testing.assert_allclose(found.gradient[0], factor * KERNEL[:, 0], atol=1e-4)

    ascent(wrapped)
    stack[0].set_weights([KERNEL.reshape(*SHAPE, 3), np.zeros(3)])
    norm.moving_variance.assign(np.full(3, 4))
    is_scaled_by(0.5)
    scaling.factor = -2.0
    is_scaled_by(-1)


class Signing(keras.Layer):
    def __init__(self):
        super().__init__()
        self._signs = {"forward": 1.0, "backward": 1.0}

    def call(self, x):
        forward, backward = self._signs.values()
        return backward * x + ops.stop_gradient((forward - backward) * x)


@pytest.mark.parametrize("last", [lambda x: x, ops.softmax])
def test_a_wrapped_model_follows_a_hidden_setting(last):
    signing = Signing()
    returns = "probabilities" if last is ops.softmax else "logits"
    wrapped = gbn.wrap(linear(last=lambda x: last(signing(x))), returns=returns)
    ascent(wrapped)
    signing._signs.update({"forward": -1.0, "backward": -1.0})
    np.testing.assert_allclose(ascent(wrapped).gradient[0], -KERNEL[:, 0], atol=1e-4)


def test_an_evaluation_follows_a_change_that_no_output_shows():
    signing = Signing()
    wrapped = gbn.wrap(linear(last=signing), returns="logits")
    signing._signs["backward"] = -1.0
    ascent(wrapped)
    signing._signs["backward"] = 1.0
    assert survivors(wrapped, suite="pgd").sum() <= exact_survivors().sum() + 1


def negated(how):
    """Minus the linear model, in a way that its list of layers does not show."""

    class Negated(keras.Sequential):
        def __call__(self, x, **options):
            return -super().__call__(x, **options)

    class Elsewhere(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = keras.Sequential(stack)

        def call(self, x):
            return self.body(x) * (-1 if id(self) == id(made[0]) else 1)

    convolution, norm = layers.Conv2D(3, (6, 5)), layers.BatchNormalization(epsilon=1e-9)
    stack = [keras.Input(SHAPE), convolution, norm, layers.Flatten()]
    made = [{"class": Negated, "identity": lambda _: Elsewhere()}.get(how, keras.Sequential)(stack)]
    convolution.set_weights([KERNEL.reshape(*SHAPE, 3), np.zeros(3)])
    if owner := {"model": made[0], "convolution": convolution, "norm": norm}.get(how):
        call = owner.call
        owner.call = lambda x, **options: -call(x)
    made[0](IMAGES)
    return made[0]


@pytest.mark.parametrize("how", ["class", "model", "convolution", "norm", "identity"])
def test_no_copy_drops_a_models_own_code(how):
    model = negated(how)
    classifier = classifier_of(gbn.wrap(model, returns="logits"), IMAGES)
    assert (classifier.rewritten is None) == (how == "identity")
    np.testing.assert_allclose(ascent(classifier).gradient[0], -KERNEL[:, 0], atol=1e-4)

    base = classifier_in_training(gbn.wrap(model, returns="logits"), SHAPE)
    in_step = tf.function(lambda x: TrainingClassifier(base, SHAPE).logits(x), autograph=False)
    np.testing.assert_allclose(in_step(IMAGES), -LOGITS, atol=1e-4)


@pytest.mark.parametrize("kind", ["seeded", "unseeded", "mixed"])
def test_random_and_mixed_models_keep_their_copies(kind):
    keras.utils.set_random_seed(0)
    last = {
        "seeded": lambda x: layers.GaussianNoise(1.0)(x, training=True),
        "unseeded": layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))),
        "mixed": layers.Dense(3, dtype="mixed_bfloat16"),
    }[kind]
    model = linear(last=last)
    classifier = classifier_of(gbn.wrap(model, returns="logits"), IMAGES)
    assert classifier.rewritten is not None
    assert (classifier.source.model is not model) == (kind == "mixed")


def test_a_wrapped_function_follows_what_it_closes_over():
    kernel = KERNEL.copy()
    wrapped = gbn.wrap(lambda x: ops.reshape(x, (-1, 90)) @ kernel)
    ascent(wrapped)
    kernel *= -1
    np.testing.assert_allclose(ascent(wrapped).gradient[0], -KERNEL[:, 0], atol=1e-5)


def test_nothing_keeps_an_attacked_model_alive():
    model = keras.Sequential([keras.Input(SHAPE), layers.Conv2D(3, (6, 5)), layers.Flatten()])
    gbn.attacks.PGD("linf", 0.01, steps=2)(model, IMAGES, LABELS)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("row", "returns"), [([0, 0, 0], "logits"), ([0.1] * 3, "logits"), ([0.5] * 2, "probabilities")]
)
def test_outputs_that_never_move_are_probabilities_only_if_they_sum_to_one(row, returns):
    outputs = np.tile(np.float32(row), (4, 1))
    assert guess_returns("", outputs, lambda: outputs, lambda: "unknown") == returns
