import copy
from dataclasses import dataclass

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gbn_keras as gbn
from gbn_keras.methods import GBN, Vanilla
from tests.helpers import (
    SHAPE,
    THREAT,
    FixedBatch,
    batch,
    classes,
    compiled,
    dense_net,
    fixed_versions,
    flat_weights,
    gated_net,
)

LINF = gbn.ThreatModel(linf=0.1)


def update(model, *data, **options):
    before = flat_weights(model.classifier)
    model.fit(*data, verbose=0, **{"batch_size": 64, **options})
    return flat_weights(model.classifier) - before


def test_a_step_is_algorithm_2():
    """Against the algorithm written out in plain TensorFlow, one domain at a time."""
    classifier, (images, labels) = gated_net(gate=layers.Dense(4)), batch()
    _, first, norm, _, last = classifier.layers
    trunk = [first.kernel, first.bias, norm.gamma, norm.beta, last.kernel, last.bias]
    variables = [*trunk, *norm.gate.weights]
    values = [tf.Variable(variable.numpy()) for variable in variables]
    kernel, bias, gamma, beta, out_kernel, out_bias, gate_kernel, gate_bias = values
    cross_entropy, moments, loss = tf.nn.sparse_softmax_cross_entropy_with_logits, [], 0
    with tf.GradientTape() as tape:
        for domain, version in enumerate(fixed_versions(images)):
            features = version.reshape(12, -1) @ kernel + bias
            mean, variance = tf.nn.moments(features, 0)
            moments.append((mean, variance))
            normalized = gamma[domain] * (features - mean) / tf.sqrt(variance + 1e-5) + beta[domain]
            gate = tf.stop_gradient(features) @ gate_kernel + gate_bias
            losses = cross_entropy(labels, tf.tanh(normalized) @ out_kernel + out_bias)
            loss += tf.reduce_mean(losses + cross_entropy(labels * 0 + domain, gate)) / 4
    gradients = tape.gradient(loss, values)

    history = compiled(classifier, FixedBatch()).fit(images, labels, verbose=0).history
    for variable, value, gradient in zip(variables, values, gradients, strict=True):
        np.testing.assert_allclose(variable, value - 0.1 * gradient, atol=1e-5)
    means, variances = np.moveaxis(np.array(moments), 1, 0)
    np.testing.assert_allclose(norm.moving_mean, 0.1 * means, atol=1e-6)
    np.testing.assert_allclose(norm.moving_variance, 0.9 + 0.1 * variances, atol=1e-6)
    assert history["loss"] == pytest.approx([float(loss)], rel=1e-5)


def test_fit_logs_and_works_with_stock_callbacks(tmp_path):
    model, (images, labels) = compiled(gated_net(), GBN(steps=2), metrics=["accuracy"]), batch(25)
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.EarlyStopping("val_union_accuracy", patience=9),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
    ]
    # The last batch holds one example.
    data = tf.data.Dataset.from_tensor_slices(((images * 255).astype("uint8"), labels)).batch(12)
    history = model.fit(
        data, validation_data=data, epochs=2, callbacks=callbacks, verbose=0
    ).history
    domains = [f"{name}_accuracy" for name in ("clean", "l1", "l2", "linf")]
    shared = ["loss", "accuracy", *domains]
    assert set(history) == {
        *shared, "gate_accuracy", "learning_rate", "val_union_accuracy",
        *(f"val_{name}" for name in shared)
    }  # fmt: skip
    assert np.isfinite(flat_weights(model)).all()

    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.threat, loaded.method) == (THREAT, GBN(steps=2))
    assert (flat_weights(loaded) == flat_weights(model)).all()
    assert int(loaded.optimizer.iterations) == 6


def test_the_attacks_run_inside_one_graph():
    model = compiled(gated_net(), GBN(steps=7))
    graph = tf.function(model.train_step).get_concrete_function(batch()).graph.as_graph_def()
    kinds = [node.op for node in graph.node]
    assert sum("While" in kind for kind in kinds) == 3
    everything = kinds + [
        node.op for function in graph.library.function for node in function.node_def
    ]
    assert not any("PyFunc" in kind for kind in everything)


def test_the_step_compiles_whole_under_xla():
    threat = gbn.ThreatModel(l2=0.4, linf=0.1)  # XLA would draw other numbers for l1
    plain, fused = (
        update(
            compiled(gated_net(3), GBN(steps=2, random_start=False), threat, jit_compile=jit),
            *batch(),
        )
        for jit in (False, True)
    )
    np.testing.assert_allclose(fused, plain, atol=1e-4)


def test_validation_uses_the_gates_and_weighs_every_example_once():
    classifier, (images, _) = gated_net(2), batch(101)
    classifier.layers[2].beta.assign(np.random.default_rng(0).normal(size=(2, 8)))
    labels = classes(classifier, images)
    labels[-1] = (labels[-1] + 1) % 3
    logs = compiled(classifier, threat=LINF).evaluate(
        images, labels, batch_size=100, verbose=0, return_dict=True
    )
    assert logs["clean_accuracy"] == pytest.approx(100 / 101)
    attacked = gbn.attacks.PGD("linf", 0.1)(classifier, images, labels)
    expected = np.mean(classes(classifier, attacked) == labels)
    assert logs["union_accuracy"] == logs["linf_accuracy"] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_makes_nearly_the_same_update(policy):
    exact = update(compiled(gated_net(), FixedBatch()), *batch(32))
    keras.config.set_dtype_policy(policy)
    classifier = gated_net()
    keras.config.set_dtype_policy("float32")
    model = compiled(classifier, FixedBatch())
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == (
        policy == "mixed_float16"
    )
    rounded = update(model, *batch(32))
    assert np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


@dataclass(frozen=True, kw_only=True)
class Spy(Vanilla):
    """Keeps, in the model's memory, what the step's attack and warm-up were."""

    def make_memory(self, classifier):
        memory = super().make_memory(classifier)
        memory.images, memory.attacked = (memory.add_state((4, *SHAPE)) for _ in range(2))
        return memory

    def examples(self, step):
        step.memory.images.assign(step.images)
        step.memory.attacked.assign(step.attack("linf"))
        return super().examples(step)


def spied(model, *data, **options):
    seen = []

    def look(batch, logs):
        seen.append((model.memory.images.numpy(), model.memory.attacked.numpy()))

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=look)
    model.fit(*data, batch_size=4, callbacks=[callback], verbose=0, **options)
    return np.moveaxis(np.array(seen), 1, 0)


def test_noise_and_order_differ_between_steps_and_follow_the_seed():
    first, again, other = (
        spied(
            compiled(dense_net(), Spy(steps=1, step_sizes={"linf": 1e-9}), LINF, 0.0, seed),
            *batch(4),
            epochs=4,
        )
        for seed in (0, 0, 1)
    )
    assert (first == again).all() and (first[0] != other[0]).any()
    images, attacked = first
    assert len({each.tobytes() for each in images}) > 1
    assert len({np.sort(each, axis=None).round(5).tobytes() for each in attacked - images}) == 4


def test_float16_attacks_a_confident_model_as_float32_does():
    images, _ = batch(4)
    found = []
    for policy in ("float32", "mixed_float16"):
        keras.config.set_dtype_policy(policy)
        classifier = dense_net()
        classifier.layers[-1].bias.assign([40, 0, 0])
        model = compiled(classifier, Spy(steps=1, random_start=False), LINF)
        found.append(spied(model, images, np.zeros(4, int))[1])
    assert np.mean(np.isclose(*found)) > 0.95 and np.mean(found[1] != images) > 0.5


def test_the_radius_warms_up():
    model = compiled(dense_net(), Spy(warmup_epochs=2), LINF)
    images, attacked = spied(model, *batch(8), epochs=3)
    radii = np.abs(attacked - images).max((1, 2, 3, 4))
    np.testing.assert_allclose(radii, 0.1 * np.array([1, 3, 5, 7, 8, 8]) / 8, atol=1e-6)


def test_sample_and_class_weights_scale_each_examples_loss():
    images, labels = batch()
    weights = np.array([2.0, 0.0, 1.0])
    copies = np.repeat(np.arange(12), weights[labels].astype(int))
    expected = (
        update(compiled(dense_net(), "vanilla"), images[copies], labels[copies]) * len(copies) / 12
    )
    for options in ({"sample_weight": weights[labels]}, {"class_weight": dict(enumerate(weights))}):
        found = update(compiled(dense_net(), "vanilla"), images, labels, **options)
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("last", "loss", "one_hot"),
    [
        ({"kernel_regularizer": "l2", "activity_regularizer": "l1"}, None, False),
        ({"activation": "softmax"}, "sparse_categorical_crossentropy", False),
        ({}, keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2), True),
        ({"activation": "sigmoid", "num_classes": 1}, "binary_crossentropy", False),
    ],
)
def test_vanilla_is_stock_keras_with_the_same_loss(last, loss, one_hot):
    images, labels = batch(num_classes=2)
    labels = np.eye(3)[labels] if one_hot else labels
    stock = dense_net(**last)
    stock.compile(
        keras.optimizers.SGD(0.1),
        loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    stock.fit(images, labels, verbose=0)
    model = compiled(dense_net(**last), "vanilla", loss=copy.deepcopy(loss))
    model.fit(images, labels, verbose=0)
    np.testing.assert_allclose(flat_weights(model.classifier), flat_weights(stock), atol=1e-6)


def test_a_subclassed_classifier_trains_and_a_frozen_layer_stays():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.frozen = layers.Conv2D(20, 3, trainable=False, activity_regularizer="l2")
            self.norm, self.head = gbn.GatedBatchNormalization(2), layers.Dense(3)

        def call(self, images, training=False):
            return self.head(ops.mean(self.norm(self.frozen(images), training=training), (1, 2)))

    classifier = Own()
    model = compiled(classifier, GBN(steps=2), LINF)
    model.fit(*batch(), verbose=0)
    kernel = classifier.frozen.kernel.numpy()
    model.fit(*batch(), verbose=0)
    assert (classifier.frozen.kernel.numpy() == kernel).all()
    assert (classifier.norm.moving_mean.numpy() != 0).all()


def weights_by_step(model, **options):
    seen = []
    look = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(
            (flat_weights(model.classifier), float(model.optimizer.learning_rate))
        )
    )
    model.fit(*batch(8), batch_size=4, callbacks=[look], verbose=0, **options)
    return tuple(map(np.array, zip(*seen, strict=True)))


def test_averaging_ends_with_the_weighted_mean_of_an_undisturbed_run():
    plain, _ = weights_by_step(compiled(dense_net(), Vanilla()), epochs=3)
    model = compiled(dense_net(), Vanilla(averaging=0.7))
    np.testing.assert_allclose(weights_by_step(model, epochs=3)[0], plain, atol=1e-6)
    expected = np.average(plain, axis=0, weights=0.7 ** np.arange(6)[::-1])
    np.testing.assert_allclose(flat_weights(model.classifier), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        ("one-cycle", lambda done: np.interp(done, [0, 0.3, 1], [0, 1, 0])),
        ("cosine", lambda done: np.cos(done * np.pi / 2) ** 2),
        ("thirds", lambda done: [1, 1, 0.1, 0.1, 0.01, 0.01]),
    ],
)
def test_schedules_follow_their_formulas(schedule, formula):
    _, rates = weights_by_step(
        compiled(dense_net(), Vanilla(schedule=schedule), rate=1.0), epochs=3
    )
    np.testing.assert_allclose(rates, formula((np.arange(6) + 0.5) / 6), rtol=1e-4)


def test_a_schedule_of_points_joins_them_and_can_jump():
    points = [[0, 0], [1, 1], [2, 0.5], [2, 0.1]]
    _, rates = weights_by_step(compiled(dense_net(), Vanilla(schedule=points), rate=1.0), epochs=3)
    np.testing.assert_allclose(rates, [0.25, 0.75, 0.875, 0.625, 0.1, 0.1], rtol=1e-4)


@pytest.mark.parametrize(("options", "stalled"), [({}, 5), ({"patience": 2}, 2)])
def test_a_plateau_drops_the_rate_after_its_stalled_epochs(options, stalled):
    model = compiled(dense_net(), Vanilla(schedule="plateau", **options), LINF, rate=1e-9)
    _, rates = weights_by_step(model, epochs=stalled + 2, validation_data=batch(8))
    np.testing.assert_allclose(rates[::2], [1e-9] * (stalled + 1) + [1e-10], rtol=1e-4)


def test_keep_best_restores_the_epoch_with_the_best_union():
    classifier, (images, _) = dense_net(), batch(64)
    labels = classes(classifier, images)
    model = compiled(classifier, Vanilla(keep_best=True), gbn.ThreatModel(linf=0.01), rate=0.05)
    seen = []
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(flat_weights(classifier))
    )
    # Wrong training labels make every epoch worse than the one before.
    scores = model.fit(
        images,
        (labels + 1) % 3,
        epochs=4,
        validation_data=(images, labels),
        callbacks=[look],
        verbose=0,
    ).history["val_union_accuracy"]
    assert scores[0] > max(scores[1:])
    assert (flat_weights(classifier) == seen[0]).all()


def test_nan_weights_never_reach_a_checkpoint(tmp_path):
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    with pytest.raises(FloatingPointError, match="epoch 1"):
        compiled(dense_net(), "vanilla", rate=np.inf).fit(
            *batch(), callbacks=[checkpoint], verbose=0
        )
    assert not (tmp_path / "model.keras").exists()


def test_a_generator_loses_no_batch_to_the_check():
    model = compiled(dense_net(), "vanilla")
    model.fit((batch(seed=seed) for seed in range(3)), verbose=0)
    assert int(model.optimizer.iterations) == 3
    assert model.metrics_names == ["loss", "clean_accuracy"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: compiled(gated_net(3)), "num_domains=3.*num_domains=4"),
        (lambda: compiled(dense_net()), "gbn.convert"),
        (lambda: compiled(gated_net(), "avg"), 'normalization="bn"'),
        (lambda: compiled(gated_net(), "mbn"), "num_domains=2"),
        (lambda: compiled(dense_net(), "mn"), "ModeNormalization"),
        (lambda: compiled(dense_net(), "pgd"), "one norm"),
        (lambda: compiled(dense_net(), "trade"), "Did you mean 'trades'"),
        (lambda: GBN(steps={"l3": 1}), "l3"),
        (lambda: gbn.methods.TRADES(beta=-3), "negative"),
        (lambda: compiled(gated_net()).fit((x * 255, y) for x, y in [batch()]), "255"),
        (lambda: compiled(gated_net()).fit(batch()[0] * 255, batch()[1]), "255"),
        (lambda: compiled(gated_net()).fit(batch()[0], batch()[1] + 5), "3 classes"),
        (lambda: compiled(gated_net(), GBN(keep_best=True)).fit(*batch()), "validation_data"),
        (
            lambda: compiled(gated_net()).fit(
                tf.data.Dataset.from_tensors((batch()[0] - 1, batch()[1]))
            ),
            r"\[0, 1\]",
        ),
    ],
)
def test_a_mismatch_is_refused(make, message):
    with pytest.raises(gbn.InputError, match=message):
        make()
