import keras
import numpy as np
import pytest
from keras import layers

from gbn_keras import GatedBatchNormalization, InputError, ModeNormalization, models, routing
from gbn_keras.layers.inspection import gated_layers

NORMALIZATIONS = (layers.BatchNormalization, GatedBatchNormalization, ModeNormalization)


def normalizations(model):
    return [layer for layer in model.layers if isinstance(layer, NORMALIZATIONS)]


def convolution_weights(model):
    return sum(each.count_params() for each in model.layers if isinstance(each, layers.Conv2D))


@pytest.mark.parametrize(
    ("name", "shape", "count", "weights"),
    [
        ("lenet", (28, 28, 1), 2, (25 + 1) * 6 + (25 * 6 + 1) * 16),
        ("resnet20", (32, 32, 3), 19, pytest.approx(0.27e6, rel=0.01)),
        ("resnet34", (64, 64, 3), 33, pytest.approx(21.3e6, rel=0.01)),
        ("vgg16", (32, 32, 3), 13, pytest.approx(14.7e6, rel=0.01)),
        ("wide_resnet", (32, 32, 3), 25, pytest.approx(36.5e6, rel=0.01)),
    ],
)
def test_architectures_have_their_published_sizes(name, shape, count, weights):
    model = models.ARCHITECTURES[name](shape, 10, "bn")
    assert (len(normalizations(model)), convolution_weights(model)) == (count, weights)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("lenet", (16, 21, 1), {}),
        ("convnet", (20, 23, 3), {}),
        ("bandnet", (21, 20, 3), {}),
        ("resnet20", (5, 3, 2), {}),
        ("vgg16", (9, 4, 3), {"gates": "shared"}),
        ("wide_resnet", (1, 7, 3), {"depth": 10, "width": 2, "gates": "conv"}),
    ],
)
def test_small_oblong_images_train_every_layer(name, shape, options):
    model = models.ARCHITECTURES[name](shape, 7, num_domains=3, gated_layers=None, **options)
    with routing(2):
        logits = model(np.random.rand(2, *shape), training=True)
    assert logits.shape == (2, 7) and np.isfinite(logits).all()
    for layer in normalizations(model):
        assert layer.moving_mean.numpy().any(axis=1).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("gates", "kinds", "gate_count"),
    [
        ("pooled", ["pooled"] * 3, 3),
        ("fc", ["fc"] * 3, 3),
        ("paper", ["conv", "fc", "fc"], 3),
        ("shared", [None] * 3, 1),
    ],
)
def test_gate_layouts_start_at_the_first_gated_layer(gates, kinds, gate_count):
    model = models.wide_resnet((4, 4, 1), 2, "gbn", 4, gates, [5, 1, 2], depth=10, width=1)
    assert gated_layers(model) == [normalizations(model)[index] for index in (1, 2, 5)]
    assert [layer.gate_kind for layer in gated_layers(model)] == kinds
    with routing() as seen:
        model(np.zeros((1, 4, 4, 1)))
    assert len(seen.gate_logits) == gate_count


@pytest.mark.parametrize("normalization", ["bn", "gbn", "mn"])
def test_options_reach_the_layers(normalization):
    model = models.lenet((16, 16, 1), 2, normalization, gated_layers=[1], synchronized=True)
    second = NORMALIZATIONS[["bn", "gbn", "mn"].index(normalization)]
    assert list(map(type, normalizations(model))) == [layers.BatchNormalization, second]
    for layer in normalizations(model):
        assert (layer.momentum, layer.epsilon, layer.synchronized) == (0.9, 1e-5, True)


@pytest.mark.parametrize("gates", ["pooled", "shared"])
def test_logits_are_float32_under_a_mixed_policy(gates):
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = models.lenet((16, 16, 1), 2, gates=gates, gating="hard")
    assert model(np.zeros((1, 16, 16, 1), np.float32)).dtype == "float32"
    assert {(each.compute_dtype, each.gating) for each in gated_layers(model)} == {
        ("bfloat16", "hard")
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": (15, 28, 1)}, "at least 16x16"),
        ({"input_shape": (28, 28)}, "height, width, channels"),
        ({"input_shape": (28, None, 1)}, r"input_shape\[1\]"),
        ({"num_classes": 0}, "num_classes"),
        ({"normalization": "gnb"}, "gbn, bn, mn"),
        ({"gates": "papers"}, "Did you mean 'paper'"),
        ({"gated_layers": [2]}, "from 0 to 1"),
        ({"gated_layers": [-1], "normalization": "bn"}, "from 0 to 1"),
        ({"gated_layers": 1}, "a list"),
        ({"gated_layers": []}, "a list"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        models.lenet(**{"input_shape": (16, 16, 1), "num_classes": 2, **options})


def test_a_wide_resnet_of_impossible_depth_is_refused():
    with pytest.raises(InputError, match=r"6n \+ 4"):
        models.wide_resnet((8, 8, 3), 2, depth=20)


def test_the_middle_band_ignores_noise_on_black_and_white_and_every_pixel_has_a_gradient():
    model = models.bandnet((20, 20, 1), 2)
    bands = keras.Model(model.input, normalizations(model)[0].input)
    random = np.random.default_rng(0)
    clean = random.integers(2, size=(3, 20, 20, 1)).astype("float32")
    noisy = np.abs(clean - random.uniform(0, 0.3, clean.shape))
    blocks = clean.reshape(3, 10, 2, 10, 2).transpose(0, 1, 3, 2, 4).reshape(3, 10, 10, 4)
    found = [np.reshape(bands(images), (3, 10, 10, 4, 4)) for images in (clean, noisy)]
    assert (found[0][..., 1] == blocks).all() and (found[1][..., 1] == blocks).all()
    assert ((found[0][..., 3] > 0) & (found[0][..., 3] < 1)).all()
    assert not bands.trainable_weights
