"""Every kind of gradient, for one network in Keras, ONNX and PyTorch, against NumPy."""

import itertools

import keras
import numpy as np
import onnx
import pytest
from keras import layers, ops
from onnx import helper, numpy_helper
from scipy import special

import gbn_keras as gbn
from gbn_keras import gradients
from gbn_keras.calling.wrapped import classifier_of

RANDOM = np.random.default_rng(0)
SHAPE = (5, 4, 2)
IMAGES = RANDOM.random((6, *SHAPE), "float32")
POINTS = IMAGES.reshape(6, -1)
WEIGHTS = RANDOM.normal(size=(6, 3)).astype("float32")  # of each example's logits, in its loss
KERNEL = RANDOM.normal(0, 8, (2, 3)).astype("float32")
KINKS = ("relu", "relu6", "clip", "maximum", "minimum", "sigmoid", "tanh", "pool")
HEADS = {
    name: RANDOM.normal(size=(4, 3, 3, 3) if name == "pool" else (5, 4, 3, 3)).astype("float32")
    for name in KINKS
}
LOW, HIGH = -1.0, 2.0
GUARD = -1e3  # A bound on the logits, which is never reached and is not softened.


def weighted(logits, gates, weights):
    return ops.sum(logits * weights, axis=1)


def by_hand(softness=0.0, rounding_slope=0.0, skips_preprocessing=False):
    """The logits and the gradient. The network squares a half-rounded image, and has each kink."""
    blend = (np.round(8 * IMAGES) / 8 + IMAGES).astype("float64") / 2
    z = blend**2 @ KERNEL

    def width(values):
        return softness * np.abs(values).mean((1, 2, 3), keepdims=True) + 1e-20

    def above(lead, spread=None):
        spread = width(lead) if spread is None else spread
        return 0.5 + 0.5 * lead / (np.abs(lead) + spread)

    def squashing(height):
        stretch = np.maximum(width(z), 1 / height)
        return height * special.expit(z / stretch) * special.expit(-z / stretch) / stretch

    values_and_slopes = {
        "relu": (z.clip(0), above(z)),
        "relu6": (z.clip(0, 6), above(z) - above(z - 6, width(z))),
        "clip": (z.clip(LOW, HIGH), above(HIGH - z) * above(z.clip(max=HIGH) - LOW)),
        "maximum": (z.clip(LOW), above(z - LOW)),
        "minimum": (z.clip(max=HIGH), above(HIGH - z)),
        "sigmoid": (special.expit(z), squashing(1)),
        "tanh": (np.tanh(z), squashing(2)),
    }
    upstream = {name: np.einsum("hwck,nk->nhwc", HEADS[name], WEIGHTS) for name in KINKS}
    in_z = sum(upstream[name] * slope for name, (_, slope) in values_and_slopes.items())
    windows = [np.s_[:, a : a + 4, b : b + 3] for a, b in itertools.product((0, 1), repeat=2)]
    pooled = np.max([z[each] for each in windows], axis=0)
    for each in windows:
        in_z[each] += upstream["pool"] * ((1 - softness) * (z[each] == pooled) + softness / 4)
    features = {name: pair[0] for name, pair in values_and_slopes.items()} | {"pool": pooled}
    logits = sum(np.einsum("nhwc,hwck->nk", features[name], HEADS[name]) for name in KINKS)
    gradient = in_z @ KERNEL.T * (1 if skips_preprocessing else blend * (1 + rounding_slope))
    return logits, gradient.reshape(POINTS.shape)


def in_keras(path=None):
    images = keras.Input(SHAPE)
    convolution = layers.Conv2D(3, 1, use_bias=False)
    z = convolution(ops.square((ops.round(8 * images) / 8 + images) / 2))
    convolution.set_weights([KERNEL[None, None]])
    features = {
        "relu": layers.ReLU()(z),
        "relu6": layers.ReLU(6.0)(z),
        "clip": ops.clip(z, LOW, HIGH),
        "maximum": ops.maximum(z, LOW),
        "minimum": ops.minimum(z, HIGH),
        "sigmoid": ops.sigmoid(z),
        "tanh": ops.tanh(z),
        "pool": layers.MaxPooling2D(2, 1)(z),
    }
    parts = [layers.Flatten()(features[name]) @ HEADS[name].reshape(-1, 3) for name in KINKS]
    return keras.Model(images, ops.maximum(layers.Add()(parts), GUARD))


def channels_first_head(name):
    return HEADS[name].transpose(2, 0, 1, 3).reshape(-1, 3)


def in_onnx(path):
    nodes, constants = [], []

    def node(operator, *inputs, **attributes):
        names = [each if isinstance(each, str) else constant(each) for each in inputs]
        nodes.append(helper.make_node(operator, names, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(value):
        constants.append(numpy_helper.from_array(np.float32(value), f"c{len(constants)}"))
        return constants[-1].name

    rounded = node("Div", node("Round", node("Mul", "x", 8)), 8)
    blend = node("Div", node("Add", rounded, "x"), 2)
    z = node("Conv", node("Pow", blend, 2), KERNEL.T[..., None, None])
    features = {
        "relu": node("Relu", z),
        "relu6": node("Clip", z, 0, 6),
        "clip": node("Clip", z, LOW, HIGH),
        "maximum": node("Max", z, LOW),
        "minimum": node("Min", z, HIGH),
        "sigmoid": node("Sigmoid", z),
        "tanh": node("Tanh", z),
        "pool": node("MaxPool", z, kernel_shape=[2, 2]),
    }
    parts = [node("MatMul", node("Flatten", features[e]), channels_first_head(e)) for e in KINKS]
    outputs = [helper.make_empty_tensor_value_info(node("Max", node("Sum", *parts), GUARD))]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (1, 2, 5, 4))]
    graph = helper.make_graph(nodes, "test", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path / "model.onnx")
    return gbn.wrap(path / "model.onnx", channels_first=True)


def in_torch(path):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    class Network(torch.nn.Module):
        def forward(self, x):
            squared = torch.square((torch.round(8 * x) / 8 + x) / 2)
            z = functional.conv2d(squared, torch.tensor(KERNEL.T[..., None, None]))
            features = {
                "relu": functional.relu(z + 0, inplace=True),
                "relu6": torch.nn.ReLU6()(z),
                "clip": z.clamp(LOW, max=HIGH),
                "maximum": torch.maximum(z, torch.tensor(LOW)),
                "minimum": (z + 0).clamp_max_(HIGH),
                "sigmoid": z.sigmoid(),
                "tanh": torch.tanh(z),
                "pool": torch.nn.MaxPool2d(2, 1)(z),
            }
            parts = [features[e].flatten(1) @ torch.tensor(channels_first_head(e)) for e in KINKS]
            return sum(parts).clamp(GUARD)

    return Network()


@pytest.fixture(scope="module", params=[in_keras, in_onnx, in_torch])
def classifier(request, tmp_path_factory):
    return classifier_of(request.param(tmp_path_factory.mktemp("model")), IMAGES)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (gradients.Exact(), {}),
        (gradients.SoftenedActivations(0.3), {"softness": 0.3}),
        (gradients.SoftenedActivations(0.3).faded(0.5), {"softness": 0.15}),
        (gradients.StraightThrough(), {"rounding_slope": 1}),
        (gradients.SkipPreprocessing(), {"skips_preprocessing": True}),
        (gradients.Averaged(gradients.SoftenedActivations(1), 2).faded(0.5), {"softness": 0.5}),
    ],
    ids=str,
)
def test_each_kind_is_alike_in_every_framework(classifier, kind, options):
    logits, gradient = by_hand(**options)
    found = kind(classifier, weighted, POINTS, WEIGHTS)
    assert kind.applies_to(classifier)
    close(found.gradient, gradient)
    close(found.logits, logits)
    close(found.loss, (logits * WEIGHTS).sum(1))


def linear(kernel, *before):
    model = keras.Sequential([keras.Input(SHAPE), *before, layers.Flatten(), layers.Dense(3)])
    model.layers[-1].set_weights([kernel, np.zeros(3)])
    return model


LINEAR = RANDOM.normal(size=(40, 3)).astype("float32")


def test_a_surrogate_gives_the_gradient_and_the_model_the_logits(classifier):
    assert "no surrogate" in gradients.Surrogate().obstacle(classifier)
    helped = classifier.replace(surrogate=classifier_of(linear(LINEAR), IMAGES))
    found = gradients.Surrogate()(helped, weighted, POINTS, WEIGHTS)
    close(found.gradient, WEIGHTS @ LINEAR.T)
    close(found.logits, by_hand()[0])


def test_a_kind_that_has_nothing_to_go_around_or_cannot_be_taken_says_so():
    plain = classifier_of(linear(LINEAR), IMAGES)
    for kind in (gradients.StraightThrough(), gradients.SkipPreprocessing()):
        assert kind.obstacle(plain) is None and not kind.applies_to(plain)
    with pytest.raises(gbn.InputError, match=r"softened-gates gradient .* no gates"):
        gradients.SoftenedGates()(plain, weighted, POINTS, WEIGHTS)
    queried = classifier_of(gbn.BlackBox(lambda x: x.reshape(len(x), -1) @ LINEAR), IMAGES)
    with pytest.raises(gbn.InputError, match="only be queried"):
        gradients.Averaged()(queried, weighted, POINTS, WEIGHTS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gradients.SoftenedActivations(-0.1),
        lambda: gradients.SoftenedGates(np.nan),
        lambda: gradients.ThroughBranch("l1"),
        lambda: gradients.Averaged("exact"),
        lambda: gradients.Averaged(samples=0),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(gbn.InputError):
        make()


def test_averaging_draws_anew_for_each_sample():
    class Flipping(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, x):
            return x * ops.sign(keras.random.normal((), seed=self.seeds))

    random = classifier_of(linear(LINEAR, Flipping()), IMAGES)
    kind = gradients.Averaged(samples=7)
    in_graph = random.compiled("averaged", lambda *given: kind.in_graph(random, weighted, *given))
    for found in (kind(random, weighted, POINTS, WEIGHTS), in_graph(POINTS, WEIGHTS)):
        signs = np.sign(np.asarray(found.sampled_logits)[0, :, 0] / (POINTS @ LINEAR)[0, 0])
        assert len(signs) == 7 and set(signs) == {-1, 1}
        close(found.gradient, signs.mean() * WEIGHTS @ LINEAR.T)
        close(found.logits, signs.mean() * POINTS @ LINEAR)


def test_the_gradients_through_gates_are_those_of_their_routing():
    """The logits are the branches' shifts, mixed by a hard gate that is linear in the image."""
    layer = gbn.GatedBatchNormalization(3, layers.Dense(3, use_bias=False), "hard")
    model = keras.Sequential([keras.Input(SHAPE), layers.Flatten(), layer, layers.Dense(3)])
    gate, shifts = 6 * LINEAR, RANDOM.normal(size=(3, 40)).astype("float32")
    layer.gate.set_weights([gate])
    layer.gamma.assign(np.zeros((3, 40)))
    layer.beta.assign(shifts)
    model.layers[-1].set_weights([LINEAR, np.zeros(3)])
    gated, scores, branch_logits = classifier_of(model, IMAGES), POINTS @ gate, shifts @ LINEAR
    real = branch_logits[scores.argmax(1)]

    assert np.ptp(scores, axis=1).min() < 20 < np.ptp(scores, axis=1).max()
    divisor = 2 * np.maximum(np.ptp(scores, axis=1, keepdims=True) / 20, 1)
    shares, gains = special.softmax(scores / divisor, axis=1), WEIGHTS @ branch_logits.T
    in_scores = shares * (gains - (shares * gains).sum(1, keepdims=True)) / divisor
    found = gradients.SoftenedGates(3).faded(0.5)(gated, weighted, POINTS, WEIGHTS)
    close(found.gradient, in_scores @ gate.T)
    close(found.logits, real)

    def with_gate(logits, gates, weights):
        return weighted(logits, gates, weights) + gates[0][:, 0]

    branches = np.arange(6) % 3
    found = gradients.ThroughBranch(branches)(gated, with_gate, POINTS, WEIGHTS)
    close(found.loss, gains[np.arange(6), branches] + scores[:, 0])
    close(found.gradient, np.tile(gate[:, 0], (6, 1)))
    close(found.logits, real)
