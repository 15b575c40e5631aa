import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from gbn_keras import GatedBatchNormalization, InputError, SharedGate, routing
from gbn_keras.rewriting import float32_rules, rewrite

ROOT = Path(__file__).parents[1]
IMAGES = np.random.default_rng(0).normal(1, 2, (9, 5, 4, 3)).astype(np.float32)
VECTORS = IMAGES[:, 0, 0]
DOMAINS = np.array([0, 2, 2, 0, 1, 2, 1, 0, 1])
each_rank = pytest.mark.parametrize("x", [IMAGES, VECTORS], ids=["images", "vectors"])


def randomized(layer):
    random = np.random.default_rng(1)
    for weight in layer.weights:
        low, high = (0.5, 2) if weight.name in ("gamma", "moving_variance") else (-0.3, 0.3)
        weight.assign(random.uniform(low, high, weight.shape))
    return layer


def built(x=IMAGES, **options):
    layer = GatedBatchNormalization(**options)
    layer.build(x.shape)
    return randomized(layer)


def branch(layer, k, x, mean=None, variance=None):
    """Equation 1, by default with the moving statistics."""
    if mean is None:
        mean, variance = layer.moving_mean.numpy()[k], layer.moving_variance.numpy()[k]
    normalized = (x - mean) / np.sqrt(variance + layer.epsilon)
    return layer.gamma.numpy()[k] * normalized + layer.beta.numpy()[k]


def mixed(layer, weights, x):
    """Equation 3."""
    branches = [branch(layer, k, x) for k in range(layer.num_domains)]
    return np.einsum("nk,kn...->n...", weights, branches)


def relu(x):
    return np.maximum(x, 0)


def convolve(x, kernel, stride):
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return np.einsum("nhwcij,ijcd->nhwd", windows[:, ::stride, ::stride], kernel)


def gate_logits(kind, gate, x):
    first, second, kernel, bias = gate.get_weights()
    if kind == "conv":
        return (
            relu(convolve(relu(convolve(x, first, 1)), second, 2)).reshape(len(x), -1) @ kernel
            + bias
        )
    if kind == "pooled" and x.ndim == 4:
        x = np.hstack([x.mean((1, 2)), np.sqrt(x.var((1, 2)) + 1e-4)])
    return relu(x.reshape(len(x), -1) @ first + second) @ kernel + bias


def model_with_every_gate():
    own_gate = keras.Sequential([layers.GlobalMaxPooling2D(), layers.Dense(4)])
    x = images = keras.Input(IMAGES.shape[1:])
    shared = SharedGate()(x)
    for gate in ("pooled", "conv", "fc", own_gate):
        x = GatedBatchNormalization(gate=gate)(x)
    for gating in ("soft", "hard"):
        x = GatedBatchNormalization(gate=None, gating=gating)([x, shared])
    return randomized(keras.Model(images, x))


@each_rank
def test_training_normalizes_each_domain_by_its_own_moments(x):
    layer = built(x, momentum=0.8)
    means, variances = layer.moving_mean.numpy(), layer.moving_variance.numpy()
    with routing(DOMAINS):
        outputs = layer(x, training=True).numpy()
    for k in range(3):
        group = x[k == DOMAINS]
        mean, variance = group.reshape(-1, 3).mean(0), group.reshape(-1, 3).var(0)
        assert_allclose(outputs[k == DOMAINS], branch(layer, k, group, mean, variance), atol=1e-4)
        means[k] = 0.8 * means[k] + 0.2 * mean
        variances[k] = 0.8 * variances[k] + 0.2 * variance
    # Domain 3 was not in the batch, and keeps its statistics.
    assert_allclose(layer.moving_mean, means, atol=1e-5)
    assert_allclose(layer.moving_variance, variances, atol=1e-5)


@pytest.mark.parametrize("gating", ["soft", "hard"])
@pytest.mark.parametrize(
    ("kind", "x"),
    [("pooled", IMAGES), ("conv", IMAGES), ("fc", IMAGES), ("pooled", VECTORS), ("fc", VECTORS)],
)
def test_inference_mixes_the_branches_by_the_gate(kind, x, gating):
    layer = built(x, gate=kind, gating=gating)
    logits = gate_logits(kind, layer.gate, x)
    weights = softmax(logits, axis=1) if gating == "soft" else np.eye(4)[logits.argmax(1)]
    assert_allclose(layer(x), mixed(layer, weights, x), atol=1e-4)


def test_a_tied_hard_gate_takes_one_branch():
    layer = built(VECTORS, gate=layers.Dense(4), gating="hard")
    layer.gate.set_weights([np.zeros((3, 4)), np.array([0, 1, 1, 0])])
    assert_allclose(layer(VECTORS), branch(layer, 1, VECTORS), atol=1e-5)


def test_a_gate_of_the_users_own():
    layer = built(VECTORS, gate=layers.Dense(4))
    kernel, bias = layer.gate.get_weights()
    weights = softmax(VECTORS @ kernel + bias, axis=1)
    assert_allclose(layer(VECTORS), mixed(layer, weights, VECTORS), atol=1e-5)


def test_a_shared_gate_steers_many_layers_and_is_recorded_once():
    gate, first, second = SharedGate(), *(GatedBatchNormalization(gate=None) for _ in range(2))
    images = keras.Input(IMAGES.shape[1:])
    shared = gate(images)
    model = randomized(keras.Model(images, second([first([images, shared]), shared])))
    with routing() as seen:
        outputs = model(IMAGES)
    logits = gate_logits("conv", gate.gate, IMAGES)
    weights = softmax(logits, axis=1)
    assert_allclose(outputs, mixed(second, weights, mixed(first, weights, IMAGES)), atol=1e-4)
    assert_allclose(seen.gate_logits, [logits], atol=1e-4)


def test_routing_forces_a_branch_or_a_mixture_or_softens_the_gate():
    layer = built(gating="hard")
    softened = softmax(gate_logits("pooled", layer.gate, IMAGES) / 3, axis=1)
    for options, weights in [
        ({"domains": 2}, np.eye(4)[[2] * 9]),
        ({"domains": DOMAINS}, np.eye(4)[DOMAINS]),
        ({"mixture": [0.5, 0, 0.2, 0.3]}, np.tile([0.5, 0, 0.2, 0.3], (9, 1))),
        ({"temperature": 3.0}, softened),
    ]:
        with routing(**options):
            assert_allclose(layer(IMAGES), mixed(layer, weights, IMAGES), atol=1e-4)


@each_rank
@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": False}])
def test_one_domain_is_stock_batch_normalization(x, options):
    options = {"momentum": 0.7, "epsilon": 1e-3, **options}
    results = []
    for layer in (GatedBatchNormalization(1, **options), layers.BatchNormalization(**options)):
        layer.build(x.shape)
        inputs = tf.constant(x)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = randomized(layer)(inputs, training=True)
            loss = ops.sin(outputs)
        results.append([outputs, tape.gradient(loss, inputs), layer(x)])
    assert_allclose(*results, atol=1e-4)


@each_rank
def test_a_batch_of_one_stays_finite(x):
    layer = built(x)
    with routing(1):
        outputs = layer(x[:1], training=True)
    assert_allclose(np.reshape(outputs, (-1, 3)).mean(0), layer.beta[1], atol=1e-3)
    assert all(np.isfinite(weight).all() for weight in layer.get_weights())


@pytest.mark.parametrize(("x", "domain"), [(IMAGES, 3), (VECTORS, 3), (VECTORS[:5], 1)])
def test_a_branch_with_no_spread_in_the_batch_lends_its_moving_statistics(x, domain):
    """Domain 3 has no example, and domain 1 has a single one among the first five."""
    layer = built(x)
    with routing(DOMAINS[: len(x)], record_gates=True) as route:
        route.remix = lambda own, gated: ops.one_hot([domain] * len(x), 4)
        outputs = layer(x, training=True)
    assert_allclose(outputs, branch(layer, domain, x), atol=1e-4)


def test_an_overflow_does_not_reach_the_moving_statistics():
    layer = built()
    before = layer.moving_mean.numpy()
    with routing(0):
        layer(IMAGES * np.inf, training=True)
    assert_array_equal(layer.moving_mean, before)


def test_the_gate_loss_trains_the_gates_alone():
    trunk, gated = layers.Conv2D(3, 1), model_with_every_gate()
    with tf.GradientTape() as tape, routing(DOMAINS, record_gates=True) as seen:
        gated(trunk(IMAGES), training=True)
        loss = sum(ops.sparse_categorical_crossentropy(DOMAINS, z, True) for z in seen.gate_logits)
    weights = trunk.trainable_weights + gated.trainable_weights
    gradients = tape.gradient(loss, [weight.value for weight in weights])
    assert len(seen.gate_logits) == 5
    for weight, gradient in zip(weights, gradients, strict=True):
        is_in_gate = weight.name in ("kernel", "bias") and trunk.name not in weight.path.split("/")
        assert (gradient is not None) == is_in_gate, weight.path


def test_training_without_routing_is_a_clear_error():
    model = keras.Sequential([keras.Input((3,)), GatedBatchNormalization()])
    model.compile("sgd", "mse")
    with pytest.raises(InputError, match="AdversarialModel"):
        model.fit(VECTORS, VECTORS, verbose=0)


def test_routing_reaches_into_subclassed_and_nested_models_in_a_trace():
    layer = built()

    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = keras.Sequential([keras.Sequential([layer])])

        def call(self, x):
            return self.inner(x)

    model = Network()
    model(IMAGES)

    @tf.function
    def routed(x, domain):
        with routing(domain):
            return model(x)

    for k in (1, 3):
        assert_allclose(routed(IMAGES, tf.constant(k)), branch(layer, k, IMAGES), atol=1e-5)


def test_other_threads_do_not_see_a_routing():
    layer = built()
    gated = layer(IMAGES)
    with routing(1), ThreadPoolExecutor() as pool:
        assert_array_equal(pool.submit(layer, IMAGES).result(), gated)
        assert not np.allclose(layer(IMAGES), gated)
    assert_array_equal(layer(IMAGES), gated)


@pytest.mark.parametrize("when", ["constructed", "built"])
def test_a_frozen_layer_trains_nothing_and_uses_its_moving_statistics(when):
    layer = built(trainable=when != "constructed")
    layer.trainable = False
    before = layer.moving_mean.numpy()
    assert_array_equal(layer(IMAGES, training=True), layer(IMAGES))
    assert_array_equal(layer.moving_mean, before)
    assert not layer.trainable_weights
    layer.trainable = True
    assert len(layer.trainable_weights) == 2 + 4


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_float32_statistics_that_move(policy):
    layer = GatedBatchNormalization(momentum=0.999, dtype=policy)
    with routing(0):
        outputs = layer(IMAGES, training=True)
    assert outputs.dtype.name == policy.removeprefix("mixed_")
    assert {weight.dtype for weight in layer.weights} == {"float32"}
    # The step is too small for a 16-bit average near 1 to take exactly.
    assert_allclose(layer.moving_variance[0], 0.999 + 0.001 * IMAGES.var((0, 1, 2)), atol=3e-5)
    expected = mixed(layer, softmax(gate_logits("pooled", layer.gate, IMAGES), axis=1), IMAGES)
    assert_allclose(ops.cast(layer(IMAGES), "float32"), expected, atol=0.1)
    assert_allclose(rewrite(layer, float32_rules(layer))(IMAGES), expected, atol=1e-5)


def test_config_keeps_every_setting():
    settings = {"num_domains": 3, "gating": "hard", "momentum": 0.5, "epsilon": 0.1}
    settings |= {"center": False, "synchronized": True, "name": "norm", "trainable": False}
    regularizer = keras.regularizers.L2(0.5)
    layer = built(gate="fc", gamma_regularizer=regularizer, dtype="mixed_float16", **settings)
    copy = GatedBatchNormalization.from_config(layer.get_config())
    assert {name: getattr(copy, name) for name in settings} == settings
    assert (copy.gate_kind, copy.compute_dtype, copy.gamma_regularizer.l2) == ("fc", "float16", 0.5)


def test_a_keras_file_loads_in_a_new_process(tmp_path):
    model = model_with_every_gate()
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "images.npy", IMAGES)
    program = (
        "import sys, gbn_keras, keras, numpy\n"
        "model = keras.saving.load_model(sys.argv[1] + '/model.keras')\n"
        "outputs = model(numpy.load(sys.argv[1] + '/images.npy'))\n"
        "numpy.savez(sys.argv[1] + '/loaded.npz', outputs, *model.get_weights())"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, cwd=ROOT)
    outputs, *weights = np.load(tmp_path / "loaded.npz").values()
    assert_allclose(outputs, model(IMAGES), atol=1e-5)
    for loaded, original in zip(weights, model.get_weights(), strict=True):
        assert_array_equal(loaded, original)


def test_summary_counts_branches_and_gate(capsys):
    keras.Sequential([keras.Input((5, 4, 3)), GatedBatchNormalization()]).summary()
    printed = capsys.readouterr().out
    assert f"Trainable params: {2 * 4 * 3 + (6 + 1) * 32 + (32 + 1) * 4}" in printed
    assert f"Non-trainable params: {2 * 4 * 3}" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_domains": 0}, "at least 1"),
        ({"gate": "pool"}, "Did you mean 'pooled'"),
        ({"gating": "firm"}, "soft, hard"),
        ({"momentum": 9}, "between 0 and 1"),
        ({"epsilon": 0}, "positive"),
        ({"gate": "conv"}, "needs image features"),
        ({"gate": None}, "probabilities"),
        ({"gate": layers.Identity()}, "one value for each domain"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        GatedBatchNormalization(**options)(VECTORS)


def test_a_domain_that_the_layer_lacks_is_refused():
    with routing(4), pytest.raises(InputError, match="domains 0 to 3"):
        built()(IMAGES)


def test_a_lenet_trained_by_another_program_gives_its_recorded_logits():
    program = ROOT.parent / "shared" / "reference" / "gated_lenet.py"
    if not program.exists():
        pytest.skip("The reference models are not here.")
    recorded = np.load(program.with_suffix(".npz"))
    classifier = runpy.run_path(str(program))["load"]()
    assert_allclose(classifier(recorded["probe_images"]), recorded["probe_logits"], atol=1e-3)
