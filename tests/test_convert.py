import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

from gbn_keras import GatedBatchNormalization, InputError, ModeNormalization, routing
from gbn_keras.layers.conversion import convert
from gbn_keras.layers.inspection import all_layers, gated_layers
from tests.test_layer import IMAGES, randomized

SHAPE = IMAGES.shape[1:]


def sequential(*stack):
    return randomized(keras.Sequential([keras.Input(SHAPE), *stack]))


def plain():
    head = [layers.Flatten(), layers.Dense(5), layers.BatchNormalization(), layers.Dense(2)]
    return sequential(layers.Conv2D(3, 1), layers.BatchNormalization(axis=3), *head)


def tangled():
    """Nested models, one layer used thrice, bare operations, a Lambda and two outputs."""
    reused = layers.BatchNormalization()
    inner_input = keras.Input(SHAPE)
    inner = keras.Model(inner_input, sequential(layers.BatchNormalization(), reused)(inner_input))
    images = keras.Input(SHAPE)
    x = reused(ops.tanh(inner(reused(images))) * 2 + images)
    x = layers.Lambda(lambda x: x + 1)(x)
    return randomized(keras.Model(images, {"a": x, "b": layers.Dense(2)(x)}))


class Block(keras.Layer):
    def build(self, shape):
        self.normalize = layers.BatchNormalization(name="hidden")
        self.normalize.build(shape)

    def call(self, x):
        return self.normalize(x)


def assert_same_outputs(first, second, images=IMAGES, **options):
    expected = keras.tree.flatten(first(images, **options))
    for actual, wanted in zip(keras.tree.flatten(second(images, **options)), expected, strict=True):
        assert_allclose(actual, wanted, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"gates": "paper"}, {"gates": "shared"}, {"gating": "hard"}, {"normalization": "mn"}],
)
def test_outputs_are_kept(options):
    model = plain()
    converted = convert(model, gated_layers=None, **options)
    kinds = [type(layer) for layer in converted.layers]
    assert (
        kinds.count(ModeNormalization if "normalization" in options else GatedBatchNormalization)
        == 2
    )
    assert_same_outputs(model, converted)


def test_each_branch_trains_like_the_original():
    model = plain()
    converted = convert(model, 3, gates="pooled")
    assert isinstance(converted, keras.Sequential)
    with routing(2):
        assert_same_outputs(model, converted, training=True)
        assert_same_outputs(model, converted)


def test_nested_models_and_reused_layers():
    model = tangled()
    converted = convert(model)
    assert len(gated_layers(converted)) == 2
    assert not any(isinstance(each, layers.BatchNormalization) for each in all_layers(converted))
    assert_same_outputs(model, converted)


def test_the_copy_shares_no_weights():
    model = tangled()
    before = model.get_weights()
    for weight in convert(model, gated_layers=[0]).weights:
        weight.assign(ops.zeros(weight.shape))
    for now, then in zip(model.get_weights(), before, strict=True):
        assert_array_equal(now, then)


@pytest.mark.parametrize("normalization", ["gbn", "mn"])
def test_settings_are_kept(normalization):
    settings = {"name": "norm", "epsilon": 0.1, "momentum": 0.5, "synchronized": True}
    model = sequential(
        layers.BatchNormalization(center=False, gamma_regularizer="l1", **settings),
        layers.BatchNormalization(scale=False, beta_regularizer="l2", dtype="mixed_float16"),
    )
    first, second = convert(model, gates="pooled", normalization=normalization).layers
    assert {name: getattr(first, name) for name in settings} == settings
    assert first.beta is None and isinstance(first.gamma.regularizer, keras.regularizers.L1)
    assert second.gamma is None and isinstance(second.beta.regularizer, keras.regularizers.L2)
    assert (first.compute_dtype, second.compute_dtype) == ("float32", "float16")


def test_frozen_state_is_kept_layer_by_layer():
    base = plain()
    base.trainable = False
    base.layers[-2].trainable = True
    model = sequential(base, layers.Dense(2))
    converted = convert(model)
    assert [each.trainable for each in converted.layers] == [False, True]
    assert [each.trainable for each in converted.layers[0].layers] == [False] * 4 + [True, False]
    frozen, thawed = gated_layers(converted)
    assert (len(frozen.trainable_weights), len(thawed.trainable_weights)) == (0, 2 + 4)


@pytest.mark.parametrize("trainable", [False, True])
def test_a_base_called_with_training_false_behaves_as_before(trainable):
    base = plain()
    base.trainable = trainable
    images = keras.Input(SHAPE)
    model = keras.Model(images, layers.Dense(2)(base(images, training=False)))
    converted = convert(model)
    assert_same_outputs(model, converted)
    with routing(1):
        assert_same_outputs(model, converted, training=True)


def test_adapted_standardisation_and_a_custom_loss_do_no_harm():
    standardise = layers.Normalization()
    standardise.adapt(IMAGES)
    model = keras.Sequential([keras.Input(SHAPE), standardise, layers.BatchNormalization()])
    model.compile("sgd", lambda truth, outputs: outputs)
    assert_same_outputs(model, convert(model))


def test_a_keras_application_converts_and_saves(tmp_path):
    model = keras.applications.MobileNet((32, 32, 3), 0.25, weights=None, include_top=False)
    images = np.random.rand(2, 32, 32, 3).astype(np.float32)
    convert(randomized(model), gates="pooled").save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(gated_layers(loaded)) == 27
    assert_same_outputs(model, loaded, images)


def test_all_layers_out_of_reach_are_named_and_can_be_left_out():
    model = sequential(
        Block(name="block"),
        layers.BatchNormalization(axis=1, name="sideways"),
        layers.BatchNormalization(gamma_constraint="non_neg", name="bounded"),
        layers.BatchNormalization(),
    )
    with pytest.raises(InputError, match=r"hidden .*inside block.*sideways .*axis 1.*bounded"):
        convert(model)
    assert_same_outputs(model, convert(model, gated_layers=[3]))


def test_a_subclassed_model_is_refused():
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.normalize = layers.BatchNormalization(name="hidden")

        def call(self, x):
            return self.normalize(x)

    model = Network()
    model(IMAGES)
    with pytest.raises(InputError, match=r"hidden .*a Network"):
        convert(model)


def test_a_layer_whose_config_is_incomplete_is_named():
    class Projection(layers.Dense):
        def __init__(self, matrix):
            super().__init__(matrix.shape[1], name="projection")

    with pytest.raises(InputError, match="Cannot copy projection"):
        convert(sequential(layers.BatchNormalization(), Projection(np.eye(3))))


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: sequential(layers.Dense(2)), {}, "no BatchNormalization"),
        (lambda: keras.Sequential([layers.BatchNormalization()]), {}, "not built"),
        (lambda: "model.keras", {}, "takes a keras.Model"),
        (lambda: sequential(layers.BatchNormalization(), plain()), {"gates": "shared"}, "nested"),
        (plain, {"normalization": "bn"}, "gbn, mn"),
    ],
)
def test_refusals(build, options, message):
    with pytest.raises(InputError, match=message):
        convert(build(), **options)
