"""`vanilla` against plain Keras: the same weights, and the same logs."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, losses, metrics, ops

import gbn_keras as gbn
from gbn_keras.methods import Examples, Method
from tests.helpers import SHAPE, batch, compiled, dense_net, flat_weights, gated_net, switch_model

LINF = gbn.ThreatModel(linf=0.05)
IMAGES, CLASSES = batch(22)
HOT = np.eye(3, dtype="float32")[CLASSES]
SOFT = 0.6 * HOT + 0.4 * np.roll(HOT, 1, axis=1)
BINARY = (CLASSES == 1).astype("float32")
WEIGHTS = np.linspace(0.2, 2, 22, dtype="float32")


def squared(labels, outputs):
    return ops.sum(ops.square(labels - outputs), axis=-1)


def one_hot_metrics():
    return ["accuracy", metrics.CategoricalCrossentropy(), metrics.AUC(name="auc"), "mae"]


def on_logits():
    return ["accuracy", metrics.SparseCategoricalCrossentropy(from_logits=True)]


def binary_metrics():
    return ["accuracy", metrics.Recall(name="recall"), metrics.BinaryCrossentropy()]


# Units, activation, labels, loss and metrics.
HEADS = {
    "logits": (3, None, CLASSES, losses.SparseCategoricalCrossentropy(True), on_logits),
    "column": (3, "softmax", CLASSES[:, None], "sparse_categorical_crossentropy", lambda: ["acc"]),
    "one-hot": (3, "softmax", HOT, "categorical_crossentropy", one_hot_metrics),
    "soft": (3, None, SOFT, losses.CategoricalCrossentropy(True, 0.1), lambda: ["accuracy"]),
    "divergence": (3, "softmax", SOFT, "kl_divergence", one_hot_metrics),
    "focal": (3, "softmax", HOT, losses.CategoricalFocalCrossentropy(), one_hot_metrics),
    "own loss": (3, "softmax", SOFT, squared, one_hot_metrics),
    "summed": (3, "softmax", HOT, losses.MeanSquaredError("sum"), one_hot_metrics),
    "by weight": (3, None, HOT, losses.CategoricalHinge("mean_with_sample_weight"), list),
    "log-softmax": (3, "log_softmax", HOT, lambda y, z: -ops.sum(y * z, -1), lambda: ["mae"]),
    "sigmoids": (3, "sigmoid", np.ceil(SOFT), "binary_crossentropy", lambda: ["binary_accuracy"]),
    "sigmoid": (1, "sigmoid", BINARY[:, None], "binary_crossentropy", binary_metrics),
    "soft sigmoid": (1, "sigmoid", SOFT[:, :1], "mse", lambda: ["mae"]),
    "logit": (1, None, BINARY, losses.BinaryCrossentropy(True), lambda: ["mae"]),
    "hinge": (1, None, 2 * BINARY - 1, "hinge", lambda: ["hinge"]),
}
OPTIONS = {
    "plain": dict,
    "weighted": lambda: {"sample_weight": WEIGHTS},
    "callbacks": lambda: {
        "validation_split": 0.25,
        "callbacks": [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            callbacks.ReduceLROnPlateau(patience=1, min_delta=9),
            callbacks.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True),
        ],
    },
}


def assert_like_keras(make, compiling, fitting, default_loss=False):
    results = []
    for is_plain in (True, False):
        keras.utils.set_random_seed(0)
        classifier, options = make(), compiling()
        model = classifier if is_plain else gbn.AdversarialModel(classifier, LINF, "vanilla")
        options |= {"loss": None} if default_loss and not is_plain else {}
        model.compile(keras.optimizers.SGD(0.05, 0.5), **options)
        history = model.fit(epochs=4, shuffle=False, verbose=0, **fitting()).history
        results.append((flat_weights(classifier), history))
    (expected_weights, expected), (weights, history) = results
    np.testing.assert_allclose(weights, expected_weights, atol=2e-5)
    for name, values in expected.items():
        np.testing.assert_allclose(history[name], values, atol=1e-4, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.slow
def test_vanilla_equals_keras(head, option):
    units, activation, labels, loss, measures = HEADS[head]
    kind = "weighted_metrics" if option == "weighted" else "metrics"
    assert_like_keras(
        lambda: dense_net(layers.BatchNormalization(momentum=0.5), units, activation=activation),
        lambda: {"loss": loss, kind: measures()},
        lambda: {"x": IMAGES, "y": labels, "batch_size": 8, **OPTIONS[option]()},
    )


def named():
    inner, image = dense_net(activation="softmax"), keras.Input(SHAPE, name="image")
    return keras.Model({"image": image}, {"kind": inner(image)})


@pytest.mark.parametrize("is_stream", [False, True])
def test_named_inputs_and_outputs(is_stream):
    x, y = {"image": IMAGES}, {"kind": HOT}
    stream = {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(8)}
    assert_like_keras(
        named,
        lambda: {
            "loss": {"kind": "mse"},
            "metrics": {"kind": ["mae"]},
            "loss_weights": {"kind": 3},
        },
        lambda: stream if is_stream else {"x": x, "y": y, "validation_data": (x, y)},
    )


def test_class_weights_regularizers_and_dropout():
    assert_like_keras(
        lambda: dense_net(layers.Dropout(0.3), kernel_regularizer="l2", activity_regularizer="l1"),
        lambda: {"loss": losses.SparseCategoricalCrossentropy(from_logits=True)},
        lambda: {"x": IMAGES, "y": CLASSES, "class_weight": {0: 0.5, 1: 2, 2: 1}},
    )


@pytest.mark.parametrize(
    ("units", "labels", "loss"),
    [
        (3, np.concatenate([HOT[:8], SOFT[8:]]), losses.CategoricalCrossentropy(True)),
        (1, np.concatenate([BINARY[:8], SOFT[8:, 0]]), losses.BinaryCrossentropy(True)),
    ],
)
def test_the_default_loss_takes_soft_labels_in_any_batch(units, labels, loss):
    stream = tf.data.Dataset.from_tensor_slices((IMAGES, labels)).batch(8)
    assert_like_keras(
        lambda: dense_net(None, units), lambda: {"loss": loss}, lambda: {"x": stream}, True
    )


def test_fractional_class_numbers_are_refused_in_any_batch():
    labels = np.concatenate([CLASSES[:8], CLASSES[8:] / 2]).astype("float32")
    stream = tf.data.Dataset.from_tensor_slices((IMAGES, labels)).batch(8)
    with pytest.raises(gbn.InputError, match="not whole"):
        compiled(dense_net(), "vanilla").fit(stream, verbose=0)
    with pytest.raises(gbn.InputError, match="sum to 1"):
        compiled(dense_net(), "vanilla").fit(IMAGES, 2 * SOFT, verbose=0)


class Halving(callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2


@pytest.mark.parametrize(
    ("callback", "is_warned"),
    [
        (callbacks.LearningRateScheduler(lambda epoch: 0.0), True),
        (callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=9), True),
        (Halving(), True),
        (callbacks.TerminateOnNaN(), False),
    ],
)
def test_a_rate_that_a_schedule_overwrites_is_warned_of(callback, is_warned):
    model = compiled(dense_net(), gbn.methods.Vanilla(schedule="cosine"))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        model.fit(IMAGES, CLASSES, epochs=3, verbose=0, callbacks=[callback])
    assert sum("cosine schedule" in str(each.message) for each in seen) == is_warned


def running(attack, domain=None, normalization="gbn"):
    class Mine(Method):
        def examples(self, step):
            return {"clean": Examples(step.images), "linf": Examples(step.run(attack, domain), 1)}

    Mine.normalization = normalization
    return Mine()


@pytest.mark.parametrize(
    "name", ["Steering", "SoftGates", "GateFooling", "GateEvasion", "TargetedSoftGates", "APGD"]
)
def test_a_gate_aware_training_attack_gets_through_a_hard_gate(name):
    from gbn_keras.fitting.steps import make_step

    classifier, images, labels = switch_model("hard", sharpness=0.5)
    options = {"branch": 0} if name == "GateEvasion" else {}
    attack = getattr(gbn.attacks, name)("linf", 0.1, steps=10, random_start=False, **options)
    model = compiled(classifier, running(attack), gbn.ThreatModel(linf=0.1))
    found = tf.function(lambda data: make_step(model, data, 0).run(attack))((images, labels))
    assert np.argmax(classifier(found), 1).any() == (name != "APGD")
    assert np.isfinite(model.fit(images, labels, verbose=0).history["loss"]).all()


@pytest.mark.parametrize(
    ("gradient", "front"),
    [
        ("straight-through", lambda x: keras.ops.round(16 * x) / 16),
        ("skip-preprocessing", lambda x: keras.ops.round(16 * x) / 16),
        ("softened-activations", lambda x: keras.ops.relu(x - 0.55)),
    ],
)
def test_a_training_attack_goes_around_what_hides_the_gradient(gradient, front):
    from gbn_keras.fitting.steps import make_step

    head = keras.layers.Dense(2, use_bias=False)
    stack = [keras.Input((2, 2, 1)), keras.layers.Lambda(front), keras.layers.Flatten(), head]
    classifier = keras.Sequential(stack)
    head.set_weights([np.tile([[-1.0, 1.0]], (4, 1))])
    data = np.full((3, 2, 2, 1), 0.5, "float32"), np.zeros(3, "int32")
    around, exact = (
        gbn.attacks.PGD("linf", 0.1, steps=10, random_start=False, gradient=each)
        for each in (gradient, "exact")
    )
    model = compiled(classifier, running(around, normalization="bn"), gbn.ThreatModel(linf=0.1))
    found = tf.function(lambda data: [make_step(model, data, 0).run(a) for a in (around, exact)])(
        data
    )
    np.testing.assert_allclose(found[0], 0.6, atol=1e-6)
    np.testing.assert_allclose(found[1], 0.5)
    assert np.isfinite(model.fit(*data, verbose=0).history["loss"]).all()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (running(gbn.attacks.PGD("linf", 0.1, gradient="surrogate")), "has no surrogate"),
        (running(gbn.attacks.Square("linf", 0.1)), "cannot make training examples"),
        (running(gbn.attacks.PGD("l2", 0.1)), "no such radius"),
        (running(gbn.attacks.Steering("linf", 0.1), domain=1), "no domain"),
        (running(gbn.attacks.Steering("linf", 0.1), normalization="bn"), "needs gates"),
    ],
)
def test_an_attack_that_cannot_train_is_refused(method, message):
    classifier = gated_net(2) if method.normalization == "gbn" else dense_net()
    with pytest.raises(gbn.InputError, match=message):
        compiled(classifier, method, LINF).fit(IMAGES, CLASSES, verbose=0)
