"""A rewritten model computes what the original does, and leaves the original alone."""

import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gbn_keras as gbn
from gbn_keras import backend
from gbn_keras.layers.inspection import all_layers
from gbn_keras.rewriting import (
    Precision,
    float32_rules,
    inference_rules,
    rewrite,
    tiling,
    training_rules,
    winograd,
)
from gbn_keras.rewriting.batch_last import BatchLast, suits_batch_last
from gbn_keras.rewriting.rows import Rows
from gbn_keras.rewriting.taps import Tap
from tests.helpers import batch, compiled, flat_weights

on_cpu = pytest.mark.skipif(not backend.uses_cpu_kernels(), reason="A GPU needs no such rule.")


def value_and_gradient(function, inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = function(inputs)
        loss = tf.sin(outputs)
    return outputs, tape.gradient(loss, inputs)


def assert_same(found, expected):
    for fast, plain in zip(found, expected, strict=True):
        np.testing.assert_allclose(fast, plain, atol=1e-4 * np.abs(plain).max())


@tf.function(autograph=False)
def stock_convolution(inputs, *options):
    # A graph drops the kernel's gradient, which can corrupt memory on AVX2 (oneDNN issue 6035).
    return value_and_gradient(lambda x: ops.conv(x, *options), inputs)


def on_rows(inputs, *options):
    return Rows.of(inputs).convolved(*options).channels_last()


@pytest.mark.parametrize("convolve", [on_rows, tiling.convolution_with_tiled_gradient])
def test_tiled_convolutions_equal_the_stock_one(convolve):
    random = np.random.default_rng(0)
    for _ in range(40):
        height, width, channels = random.integers([5, 5, 1], [12, 12, 9])
        inputs = tf.constant(random.normal(size=(2, height, width, channels)), "float32")
        sizes = (*random.integers(1, 6, 2), channels, random.choice([3, 12]))
        kernel = tf.constant(random.normal(size=sizes), "float32")
        options = (
            kernel,
            tuple(random.integers(1, 4, 2).tolist()),
            str(random.choice(["same", "valid"])),
        )
        found = value_and_gradient(lambda x, o=options: convolve(x, *o), inputs)
        assert_same(found, stock_convolution(inputs, *options))


def test_winograds_convolution_equals_a_sum_over_windows_and_so_do_its_gradients():
    random = np.random.default_rng(0)
    for height, width in [(1, 1), (2, 2), (1, 7), (3, 2), (4, 4), (5, 6), (9, 8), (16, 13)]:
        inputs, kernel, upstream = (
            random.normal(size=shape)
            for shape in ((2, height, width, 5), (3, 3, 5, 4), (2, height, width, 4))
        )

        def windows(values):
            padded = np.pad(values, [(0, 0), (1, 1), (1, 1), (0, 0)])
            return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))

        expected = (
            np.einsum("nhwcij,ijcf->nhwf", windows(inputs), kernel),
            np.einsum("nhwfij,ijcf->nhwc", windows(upstream), kernel[::-1, ::-1]),
            np.einsum("nhwcij,nhwf->ijcf", windows(inputs), upstream),
        )
        given = [tf.Variable(each, dtype="float32") for each in (inputs, kernel)]
        with tf.GradientTape() as tape:
            outputs = winograd.convolution(*given)
        gradients = tape.gradient(outputs, given, tf.constant(upstream, "float32"))
        for found, exact in zip((outputs, *gradients), expected, strict=True):
            np.testing.assert_allclose(found, exact, atol=1e-5 * np.abs(exact).max())


def test_the_fast_training_pass_equals_the_stock_one():
    model = randomised(
        gbn.models.backbone("resnet18", (12, 20, 3), 4, "bn", weights=None, stages=2)
    )
    images, start = tf.constant(batch(6, (12, 20, 3))[0]), model.get_weights()

    def outcome(called):
        @tf.function(autograph=False)
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(called(images, training=True)))
            return [loss, *tape.gradient(loss, model.trainable_weights)]

        model.set_weights(start)
        found = [*step(), *(weight.numpy() for weight in model.non_trainable_weights)]
        return found, {each.type for each in step.get_concrete_function().graph.get_operations()}

    (fast, kernels), (stock, _) = outcome(rewrite(model, training_rules())), outcome(model)
    assert {"FusedBatchNormV3", "BatchMatMulV2"} <= kernels or tf.config.list_physical_devices(
        "GPU"
    )
    for found, expected in zip(fast, stock, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_a_strided_shortcut_on_few_channels_gets_the_right_step():
    """oneDNN's own kernel gets it wrong on AVX2."""
    images, labels = batch(32, (32, 32, 3))
    shortcut = layers.Conv2D(16, 1, 2)
    model = keras.Sequential(
        [keras.Input((32, 32, 3)), shortcut, layers.Flatten(), layers.Dense(3)]
    )
    slope = (np.array(ops.softmax(model(images))) - np.eye(3)[labels]) @ model.get_weights()[2].T
    step = np.einsum("nhwc,nhwf->cf", images[:, ::2, ::2], slope.reshape(32, 16, 16, 16)) / 32
    before = shortcut.kernel.numpy()
    compiled(model, "vanilla", rate=1.0).train_on_batch(images, labels)
    np.testing.assert_allclose((before - shortcut.kernel.numpy())[0, 0], step, atol=1e-4)


def test_pooling_equals_the_stock_layer_on_ties_and_odd_sizes():
    inputs = tf.constant(np.random.default_rng(0).integers(3, size=(3, 7, 6, 2)), "float32")
    found = value_and_gradient(lambda x: Rows.of(x).pooled().channels_last(), inputs)
    assert_same(found, value_and_gradient(layers.MaxPooling2D(), inputs))


def test_the_moments_of_rows_leave_out_what_overhangs_the_last_tile():
    inputs, kernel = (
        np.random.default_rng(0).random(size) for size in ((2, 7, 9, 1), (3, 3, 1, 2))
    )
    rows = Rows.of(ops.cast(inputs, "float32")).convolved(
        ops.cast(kernel, "float32"), (1, 1), "valid"
    )
    windows = np.lib.stride_tricks.sliding_window_view(inputs, (3, 3), (1, 2))
    outputs = np.einsum("nhwcij,ijcf->nhwf", windows, kernel)
    assert_same(rows.moments(), (outputs.mean((1, 2)), outputs.var((1, 2))))


def randomised(model):
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name != "kernel":
            low = 0.5 if weight.name == "moving_variance" else -1.0
            weight.assign(random.uniform(low, 1.0, weight.shape))
    return model


class Own(keras.Model):
    """The convolution's output is read twice, and only one reader may be folded."""

    def __init__(self):
        super().__init__()
        self.convolution = layers.Conv2D(4, 3, padding="same")
        self.norm = layers.BatchNormalization(scale=False)

    def call(self, images):
        features = self.convolution(images)
        return ops.mean(ops.relu(self.norm(features)) * features, (1, 2))


def tangled():
    """A nested model and a normalization that are each used twice, and a function between."""
    block = keras.Sequential([layers.ZeroPadding2D(1), layers.Conv2D(3, 3), layers.ReLU()])
    norm, images = layers.BatchNormalization(), keras.Input((None, None, 3))
    features = layers.Conv2D(3, 1)(block(images))
    features = block(norm(features, training=False) + features)
    return keras.Model(images, ops.mean(norm(layers.Conv2D(3, 2)(features)), (1, 2)))


def across_channels():
    """Layers that must not take the rows' last axis for the channels."""
    return keras.Sequential(
        [
            keras.Input((16, 17, 3)),
            layers.Conv2D(4, 3, activation="softmax"),
            layers.Conv2D(4, 3),
            layers.BatchNormalization(axis=1),
            layers.Conv2D(4, 3),
            layers.LeakyReLU(),
            layers.Activation("softmax"),
            layers.Flatten(),
        ]
    )


def ported(padding):
    """As PyTorch models are written: standardised input, and padding as a layer."""
    return keras.Sequential(
        [
            keras.Input((16, 17, 3)),
            layers.Normalization(mean=[0.2, 0.5, 0.4], variance=[0.1, 0.3, 0.0001]),
            layers.ZeroPadding2D(padding),
            layers.Conv2D(12, 4, 2, activation="relu"),
            layers.ZeroPadding2D(padding),
            layers.Conv2D(4, 3),
            layers.BatchNormalization(),
            layers.GlobalAveragePooling2D(),
        ]
    )


@pytest.mark.parametrize(
    ("make", "domain", "is_fused"),
    [
        (lambda: gbn.models.lenet((16, 17, 3), 4), 2, False),
        (lambda: gbn.models.lenet((16, 17, 3), 4, gates="shared"), 1, False),
        (lambda: gbn.models.lenet((16, 17, 3), 4, gates="paper"), None, False),
        (lambda: gbn.models.lenet((16, 17, 3), 4), None, True),
        (lambda: gbn.models.lenet((16, 17, 3), 4, "mn"), None, True),
        (lambda: gbn.models.lenet((16, 17, 3), 4, gates="shared"), 1, True),
        (lambda: gbn.models.lenet((16, 17, 3), 4, gates="paper"), None, True),
        (across_channels, None, True),
        (lambda: gbn.models.resnet20((16, 17, 3), 4, "bn"), None, False),
        (lambda: gbn.models.backbone("resnet18", (16, 17, 3), 4, weights=None, stages=2), 1, False),
        (Own, None, False),
        (tangled, None, False),
        (lambda: gbn.wrap(tangled(), mean=0.5, returns="logits"), None, False),
        (lambda: ported(1), None, False),
        (lambda: ported(((1, 1), (1, 2))), None, True),
        (lambda: ported(((1, 1), (1, 2))), None, False),
    ],
)
def test_a_rewritten_model_equals_the_original(make, domain, is_fused):
    model, images = make(), tf.constant(batch(3, (16, 17, 3))[0])
    model(images)
    randomised(model)
    copy = rewrite(model, [BatchLast()] if is_fused else inference_rules())
    assert {*map(id, copy.variables)} == {*map(id, model.variables)}

    def fast(inputs):
        with gbn.routing(domain):
            return copy(inputs, training=False)

    found = tf.function(
        lambda: value_and_gradient(fast, images), jit_compile=is_fused, autograph=False
    )()
    with gbn.routing(domain):
        assert_same(found, value_and_gradient(model, images))


@on_cpu
def test_padding_and_normalization_leave_no_operation_of_their_own():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 9)),
            layers.ZeroPadding2D(1),
            layers.Conv2D(4, 3),
            layers.BatchNormalization(),
        ]
    )
    for each in (model, keras.Model(model.inputs[0], model.outputs[0])):
        traced = tf.function(rewrite(each, inference_rules()), autograph=False)
        graph = traced.get_concrete_function(tf.TensorSpec((None, 8, 8, 9))).graph
        on_images = [op.type for op in graph.get_operations() if is_on_images(op)]
        assert on_images == ["Placeholder", "Conv2D", "BiasAdd", "Identity"]


def is_on_images(operation):
    return any(each.shape.rank == 4 and each.shape[0] is None for each in operation.outputs)


def regularized():
    return keras.Sequential(
        [
            keras.Input((6, 6, 1)),
            layers.Conv2D(3, 3, kernel_regularizer="l2", activity_regularizer="l1"),
            layers.BatchNormalization(trainable=False),
            layers.Dropout(0.5),
            layers.Conv2D(2, 3, bias_regularizer="l2"),
            layers.BatchNormalization(gamma_regularizer="l1"),
        ]
    )


@pytest.mark.parametrize("rules", [inference_rules, training_rules])
def test_a_copy_keeps_penalties_dropout_seeds_and_frozen_layers(rules):
    model, images = randomised(regularized()), batch(4, (6, 6, 1))[0]
    copy, start = rewrite(model, rules()), [each.numpy() for each in model.variables]

    def outcome(called):
        for variable, value in zip(model.variables, start, strict=True):
            variable.assign(value)
        outputs = [called(images, training=True) for _ in range(2)]
        return [*outputs, sum(called.losses), *(each.numpy() for each in model.variables)]

    assert_same(outcome(copy), outcome(model))


def test_rewriting_leaves_the_model_and_the_random_state_alone():
    model = regularized()
    model.compile("adam", "mse")

    def state():
        attributes = [
            {name: len(each) if isinstance(each, list) else id(each) for name, each in items}
            for items in (vars(layer).items() for layer in all_layers(model))
        ]
        return random.getstate(), attributes, [type(layer) for layer in all_layers(model)]

    before = state()
    rewrite(model, [Precision("mixed_bfloat16"), *inference_rules()])(batch(2, (6, 6, 1))[0])
    assert state() == before


class Indirect(keras.Model):
    """Reaches its layers in every way but a plain attribute, and counts on their positions."""

    def __init__(self):
        super().__init__()
        self.stem = keras.Sequential([layers.Conv2D(3, 2), layers.BatchNormalization()])
        self.table = {"dense": [layers.Dense(4) for _ in range(3)]}
        self.closure = lambda x: self.table["dense"][0](x)
        self.partial = functools.partial(self.table["dense"][1], training=False)
        self.method = self.table["dense"][2].__call__

    def call(self, images):
        features = self.stem(images) + self.stem.layers[0](images) * self.stem.layers[0].filters
        return self.method(self.partial(self.closure(features)))


def own_call():
    class Doubled(keras.Model):
        def __init__(self):
            images = keras.Input((6, 6, 1))
            super().__init__(images, layers.Dense(4)(layers.Conv2D(3, 2)(images)))

        def call(self, images):
            return 2 * super().call(images)

    return Doubled()


def gated():
    return gbn.convert(regularized(), gates="pooled", gated_layers=None)


@pytest.mark.parametrize("make", [Indirect, own_call, gated])
def test_a_mixed_model_of_any_kind_computes_in_float32(make):
    images = batch(4, (6, 6, 1))[0]
    (exact := make())(images)
    keras.config.set_dtype_policy("mixed_bfloat16")
    (mixed := make())(images)
    mixed.set_weights(randomised(exact).get_weights())
    assert float32_rules(exact) == [] and rewrite(exact, []) is exact
    copy = rewrite(mixed, [*float32_rules(mixed), *inference_rules()])
    assert_same([copy(images)], [exact(images)])
    assert mixed(images).dtype == "bfloat16"


@pytest.mark.parametrize("make", [Indirect, gated])
def test_a_copy_in_another_precision_loads_the_originals_weights(make, tmp_path):
    (model := make())(batch(1, (6, 6, 1))[0])
    expected = flat_weights(randomised(model))
    model.save_weights(path := tmp_path / "saved.weights.h5")
    model.set_weights([0 * each for each in model.get_weights()])
    copy = rewrite(model, [Precision("mixed_bfloat16")])
    copy.load_weights(path)
    assert [*map(id, copy.variables)] == [*map(id, model.variables)]
    np.testing.assert_array_equal(flat_weights(model), expected)


def test_a_tap_sees_the_features_inside_a_subclassed_model():
    model, images, seen = Own(), batch(3)[0], []
    expected = model(images)

    def watcher(layer, features, compute):
        seen.append((layer, features))
        return compute()

    assert_same([rewrite(model, [Tap([model.norm], watcher)])(images)], [expected])
    model(images)
    [(layer, features)] = seen
    assert layer is model.norm
    assert_same([features], [model.convolution(images)])


def test_only_known_narrow_models_are_compiled_whole():
    lenet = gbn.models.lenet((16, 16, 1), 3)
    resizing = keras.Sequential(
        [keras.Input((20, 20, 1)), layers.Resizing(16, 16, "bicubic"), lenet]
    )
    wide = keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(32, 3)])
    answers = [suits_batch_last(model, uses_gates=True) for model in (lenet, resizing, wide)]
    assert answers == [not tf.config.list_physical_devices("GPU"), False, False]


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_training_step_is_the_same_without_the_rules(monkeypatch, request, is_eager):
    tf.config.run_functions_eagerly(is_eager)
    request.addfinalizer(lambda: tf.config.run_functions_eagerly(False))

    def trained():
        keras.utils.set_random_seed(0)
        classifier = randomised(gbn.models.lenet((16, 16, 1), 3, num_domains=2))
        method = gbn.methods.GBN(steps=3, early_stop=False)
        compiled(classifier, method, gbn.ThreatModel(l2=1)).train_on_batch(*batch(8, (16, 16, 1)))
        return flat_weights(classifier)

    fast = trained()
    monkeypatch.setattr(backend, "uses_cpu_kernels", lambda: False)
    np.testing.assert_allclose(fast, trained(), atol=1e-4)
