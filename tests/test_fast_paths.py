"""Each fast path equals the plain one."""

import contextlib
import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gbn_keras as gbn
from gbn_keras import backend
from gbn_keras.evaluation.journal import InTurn
from gbn_keras.fitting.feeding import ShuffledArrays
from gbn_keras.layers import fast_paths, fused_paths, tiling, winograd
from gbn_keras.layers.fast_training import fast_training
from gbn_keras.layers.inspection import all_layers
from gbn_keras.layers.rows import Rows
from tests.helpers import (
    THREAT,
    batch,
    classes,
    compiled,
    dense_net,
    flat_weights,
    gated_net,
    switch_model,
)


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

    def outcome(context):
        @tf.function(autograph=False)
        def step():
            with tf.GradientTape() as tape, context():
                loss = tf.reduce_sum(tf.sin(model(images, training=True)))
            return [loss, *tape.gradient(loss, model.trainable_weights)]

        model.set_weights(start)
        found = [*step(), *(weight.numpy() for weight in model.non_trainable_weights)]
        return found, {each.type for each in step.get_concrete_function().graph.get_operations()}

    (fast, kernels), (stock, _) = (
        outcome(lambda: fast_training(model)),
        outcome(contextlib.nullcontext),
    )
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
        (lambda: ported(1), None, False),
        (lambda: ported(((1, 1), (1, 2))), None, True),
        (lambda: ported(((1, 1), (1, 2))), None, False),
    ],
)
def test_a_rewritten_model_equals_the_original(make, domain, is_fused):
    model, images = make(), tf.constant(batch(3, (16, 17, 3))[0])
    model(images)
    randomised(model)
    rewritten = fused_paths.fused_inference if is_fused else fast_paths.fast_inference

    def fast(inputs):
        with gbn.routing(domain), rewritten(model):
            assert any("call" in vars(layer) for layer in all_layers(model))
            return model(inputs, training=False)

    found = tf.function(
        lambda: value_and_gradient(fast, images), jit_compile=is_fused, autograph=False
    )()
    assert not any("call" in vars(layer) for layer in all_layers(model))
    with gbn.routing(domain):
        assert_same(found, value_and_gradient(model, images))


def test_only_known_narrow_models_are_compiled_whole():
    lenet = gbn.models.lenet((16, 16, 1), 3)
    resizing = keras.Sequential(
        [keras.Input((20, 20, 1)), layers.Resizing(16, 16, "bicubic"), lenet]
    )
    wide = keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(32, 3)])
    answers = []
    tf.function(
        lambda: answers.extend(fused_paths.pays_to_fuse(m, True) for m in (lenet, resizing, wide))
    )()
    assert answers == [not tf.config.list_physical_devices("GPU"), False, False]


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_training_step_is_the_same_without_the_fast_paths(monkeypatch, request, is_eager):
    tf.config.run_functions_eagerly(is_eager)
    request.addfinalizer(lambda: tf.config.run_functions_eagerly(False))

    def trained():
        keras.utils.set_random_seed(0)
        classifier = randomised(gbn.models.lenet((16, 16, 1), 3, num_domains=2))
        method = gbn.methods.GBN(steps=3, early_stop=False)
        compiled(classifier, method, gbn.ThreatModel(l2=1)).train_on_batch(*batch(8, (16, 16, 1)))
        return flat_weights(classifier)

    fast = trained()
    monkeypatch.setattr(fast_paths.backend, "uses_cpu_kernels", lambda: False)
    np.testing.assert_allclose(fast, trained(), atol=1e-4)


def test_norms_side_by_side_give_the_report_of_norms_in_turn(monkeypatch):
    classifier, (images, _) = gated_net(), batch(24)
    task = (
        classifier,
        images,
        classes(classifier, images),
        gbn.ThreatModel(l2=0.4, linf=0.1),
        "pgd",
    )
    threads = set()

    def report(has_spare_cores):
        monkeypatch.setattr(fast_paths.backend, "has_spare_cores", lambda: has_spare_cores)
        return gbn.evaluate(*task, journal=Watchful())

    class Watchful(InTurn):
        def findings(self, jobs):
            threads.add(threading.get_ident())
            return super().findings(jobs)

    together, in_turn = report(True), report(False)
    assert len(threads) == 3
    assert 0 < in_turn.union < 1 and together.to_dict() == in_turn.to_dict()
    for norm in in_turn.radii:
        np.testing.assert_array_equal(together.adversarial[norm], in_turn.adversarial[norm])


def test_norms_side_by_side_keep_the_callers_routing(monkeypatch):
    monkeypatch.setattr(fast_paths.backend, "has_spare_cores", lambda: True)
    model, images, labels = switch_model("hard")
    model.layers[1].gate.set_weights([np.zeros((2, 2)), np.array([1, 0])])
    model.layers[1].beta.assign([[0, 0], [0, -0.45]])
    with gbn.routing(1):
        report = gbn.evaluate(model, images, labels, gbn.ThreatModel(l2=0.1, linf=0.1), "pgd")
    assert (report.clean, report.by_norm) == (1, {"l2": 0, "linf": 0})


def test_arrays_are_fed_whole_and_without_the_autotuner():
    arrays = batch(7)
    dataset = fast_paths.backend.feed(ShuffledArrays(arrays, 3, seed=None))
    assert dataset.options().autotune.enabled is False and len(dataset) == 3
    np.testing.assert_equal(list(map(np.concatenate, zip(*dataset, strict=True))), list(arrays))


def test_a_failure_in_one_norm_stops_the_others_and_is_raised(monkeypatch):
    monkeypatch.setattr(fast_paths.backend, "has_spare_cores", lambda: True)
    classifier, (images, _) = dense_net(), batch()
    started = []

    class FullDisk(InTurn):
        def findings(self, jobs):
            started.extend(jobs)
            if any(name.startswith("l2") for name in jobs):
                raise OSError("full")
            return super().findings(jobs)

    with pytest.raises(OSError, match="full"):
        gbn.evaluate(classifier, images, classes(classifier, images), THREAT, journal=FullDisk())
    assert not any("square" in name for name in started)


def test_only_our_own_meant_retracing_goes_without_a_warning(caplog):
    def ours(x):
        return 2 * x

    def theirs(x):
        return 2 * x

    for function in (backend.fused(ours), tf.function(theirs)):
        for size in range(1, 8):
            function(tf.ones(size))
    assert "theirs" in caplog.text
    assert "<locals>.ours" not in caplog.text


def test_a_fused_function_is_freed_with_its_last_user():
    def doubled(x):
        return 2 * x

    backend.fused(doubled)(tf.ones(2))
    reference = weakref.ref(doubled)
    del doubled
    gc.collect()
    assert reference() is None
