"""Mixed precision and XLA, which a run picks by itself, break no model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gbn_keras as gbn
from tests.helpers import SHAPE, batch, compiled
from training.runs.precision import fastest_precision, in_precision

RECENT_GPU = [{"compute_capability": (9, 0)}]
LINF = gbn.ThreatModel(linf=0.05)


def net(*stack):
    head = [layers.Conv2D(2, 2, name="conv"), layers.Flatten(), layers.Dense(3)]
    return keras.Sequential([keras.Input(SHAPE), *stack, *head])


class Centre(keras.Layer):
    def call(self, images):
        return images - tf.constant([0.45])


class Offset(keras.Layer):
    """Runs in bfloat16, and loses the image there."""

    def call(self, images):
        return ((images + 4096.0) - 4096.0) * 10


class Residual(keras.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def build(self, shape):
        self.inner.build(shape)

    def call(self, features):
        return features + self.inner(features)


class CentredResidual(Residual):
    def call(self, features):
        return super().call(features) - tf.constant([0.45])


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize(
    "options",
    [
        {"normalization": "mn"},
        *({"gates": kind} for kind in ("pooled", "conv", "fc", "noise", "shared", "paper")),
        {"gating": "hard"},
    ],
    ids=str,
)
def test_every_normalization_trains_and_infers(options, precision):
    classifier = gbn.convert(net(layers.Conv2D(2, 2), layers.BatchNormalization()), 2, **options)
    classifier = in_precision(classifier, precision)
    with gbn.routing(np.arange(12) % 2, record_gates=True):
        assert np.isfinite(classifier(batch()[0], training=True)).all()
    assert np.isfinite(classifier(batch()[0])).all()


@pytest.mark.parametrize("name", sorted(set(gbn.methods.METHODS) - {"abs", "certified", "vanilla"}))
def test_every_method_makes_a_step_in_bfloat16(name):
    method = gbn.methods.METHODS[name](steps=1)
    classifier = net(layers.Conv2D(2, 2), layers.BatchNormalization(), layers.ReLU())
    if method.normalization != "bn":
        classifier = gbn.convert(classifier, 2, normalization=method.normalization)
    classifier = in_precision(classifier, "mixed_bfloat16")
    model = compiled(classifier, method, LINF)
    assert np.isfinite(model.train_step(tuple(map(tf.constant, batch())))["loss"])


@pytest.mark.parametrize(
    "make",
    [
        Centre,
        Offset,
        lambda: layers.Lambda(lambda x: x - tf.constant([0.45])),
        lambda: CentredResidual(layers.Conv2D(1, 1)),
    ],
)
def test_a_layer_that_needs_float32_stays_so_and_the_rest_is_switched(make):
    classifier = net(make())
    assert fastest_precision(classifier, RECENT_GPU, SHAPE) == "mixed_bfloat16"
    classifier = in_precision(classifier, "mixed_bfloat16", SHAPE)
    assert classifier.layers[0].compute_dtype == "float32"
    assert classifier.get_layer("conv").compute_dtype == "bfloat16"
    assert np.isfinite(classifier(batch()[0])).all()


def test_an_own_layer_that_works_in_mixed_precision_is_switched():
    classifier = net(Residual(layers.ReLU()))
    classifier = in_precision(classifier, "mixed_bfloat16", SHAPE)
    own = classifier.layers[0]
    assert own.compute_dtype == own.inner.compute_dtype == "bfloat16"


def test_a_pin_beside_mixed_layers_is_kept():
    keras.config.set_dtype_policy("mixed_float16")
    classifier = net(layers.Rescaling(2.0, dtype="float32"))
    classifier = in_precision(classifier, "mixed_bfloat16", SHAPE)
    assert classifier.layers[0].compute_dtype == "float32"
    assert classifier.get_layer("conv").compute_dtype == "bfloat16"


def test_a_model_that_overflows_in_float16_stays_in_float32():
    classifier = net()
    classifier.get_layer("conv").bias.assign(ops.full((2,), 1e6))
    assert fastest_precision(classifier, [{"compute_capability": (7, 5)}], SHAPE) == "float32"
    with pytest.raises(gbn.InputError, match="--precision float32"):
        in_precision(classifier, "mixed_float16", SHAPE)


@pytest.mark.parametrize(
    ("make", "is_compiled"),
    [
        (lambda: layers.Resizing(7, 7, "nearest"), False),
        (lambda: layers.Resizing(7, 7, "bicubic"), False),
        (lambda: layers.Resizing(7, 7, "bilinear"), True),
    ],
)
def test_xla_is_used_only_where_it_has_the_attacks_gradient(make, is_compiled):
    model = compiled(net(make()), "fast", LINF, jit_compile=True)
    assert model.jit_compile == is_compiled
    assert np.isfinite(model.train_on_batch(*batch(), return_dict=True)["loss"])
