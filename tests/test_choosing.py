"""What the library chooses from the images, the threat and the model."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import ndimage

import gbn_keras as gbn
from gbn_keras.choosing.balance import balanced_order, rarest_first
from gbn_keras.choosing.mirroring import mirroring_keeps_classes
from gbn_keras.choosing.radii import are_large, threat_for
from gbn_keras.layers.inspection import gated_layers
from gbn_keras.layers.last_layer import with_new_last_layer
from tests.helpers import SHAPE, THREAT, batch, compiled, dense_net, flat_weights, gated_net
from training.data import load_data

DIGITS = load_data("mnist-sample").test.images(slice(200))
DIGIT_THREAT = gbn.ThreatModel(10, 2, 0.3)


@pytest.mark.parametrize("images", [DIGITS, 1 - DIGITS, DIGITS.repeat(3, axis=-1)])
def test_two_valued_images_get_a_digits_radii(images):
    assert threat_for(images) == DIGIT_THREAT


@pytest.mark.parametrize(
    "images",
    [
        0.5 * DIGITS,
        0.3 + 0.4 * DIGITS,
        ndimage.gaussian_filter(DIGITS, (0, 1.5, 1.5, 0)),
        DIGITS * [1, 0, 0],
        0 * DIGITS,
    ],
    ids=["faint", "grey", "blurred", "red", "black"],
)
def test_other_images_get_a_photos_radii(images):
    assert threat_for(images) == gbn.ThreatModel.for_images(images.shape[1:])


@pytest.mark.parametrize(
    ("radii", "shape", "is_large"),
    [
        ({"l1": 12, "l2": 0.5, "linf": 8 / 255}, (32, 32, 3), False),
        ({"l2": 3, "linf": 4 / 255}, (224, 224, 3), False),
        ({"l1": 10}, (28, 28, 1), True),
        ({"l2": 2}, (784,), True),
        ({"l1": 1, "linf": 0.1}, (28, 28, 1), True),
        ({"linf": 0.3}, (None, None, 1), True),
    ],
)
def test_radii_are_large_beyond_those_at_which_one_step_is_known_to_work(radii, shape, is_large):
    assert are_large(gbn.ThreatModel(**radii), shape) == is_large


def scenes(count=120):
    """Smooth colours that look the same in a mirror, and a small arrow anywhere in them."""
    random = np.random.default_rng(0)
    plain = ndimage.gaussian_filter(random.random((count, 24, 24, 3), "float32"), (0, 2, 2, 0))
    marked = plain.copy()
    for image, (top, left) in zip(marked, random.integers(17, size=(count, 2)), strict=True):
        image[top : top + 7, left : left + 7][np.tril_indices(7)] = random.integers(2)
    return plain, marked


def test_classes_that_differ_in_colour_may_be_mirrored():
    plain, labels = scenes()[0], np.arange(120) % 3
    assert mirroring_keeps_classes(plain + 0.1 * np.eye(3)[labels][:, None, None], labels)


def test_two_mirror_images_among_other_classes_may_not():
    (plain, marked), labels = scenes(), np.arange(120) % 3
    images = np.choose(labels[:, None, None, None], [marked, marked[:, :, ::-1], plain * 0.5])
    assert not mirroring_keeps_classes(images, labels)


def test_classes_whose_difference_cannot_be_seen_may_not():
    assert not mirroring_keeps_classes(scenes()[0], np.arange(120) % 2)


def test_a_balanced_epoch_has_each_class_and_each_of_its_images_equally_often():
    labels = np.repeat([0, 2], [95, 5])
    order = balanced_order(labels, np.random.default_rng(0))
    times = np.bincount(order, minlength=100)
    assert times[:95].sum() == 50 and times[:95].max() == 1 and (times[95:] == 10).all()
    assert np.bincount(labels[rarest_first(labels)[:20]]).tolist() == [15, 0, 5]


@pytest.mark.parametrize(("sizes", "margin"), [((81, 16), 7 / 2 - 7 / 3), ((48, 48), 0)])
def test_a_rare_class_is_trained_to_lead_by_a_margin(sizes, margin):
    """Without a clue in the images, the best answer is the margin alone."""
    classifier = keras.Sequential([keras.Input((1, 1, 1)), layers.Flatten(), layers.Dense(2)])
    model = compiled(classifier, gbn.methods.Vanilla(balance=True), rate=1.0)
    images = np.zeros((sum(sizes), 1, 1, 1), "float32")
    # An earlier call has compiled the step with other margins.
    model.fit(images, np.arange(len(images)) // 90, len(images), verbose=0)
    model.fit(images, np.repeat([0, 1], sizes), len(images), epochs=25, verbose=0)
    common, rare = np.array(classifier(images))[0]
    assert rare - common == pytest.approx(margin, abs=0.03)


def test_no_margin_is_set_where_no_class_is_drawn_more_often():
    classifier = keras.Sequential([keras.Input((1, 1, 1)), layers.Flatten(), layers.Dense(2)])
    model = compiled(classifier, gbn.methods.Vanilla(balance=True))
    for sizes, has_margins in (((6, 5), False), ((9, 2), True)):
        model.balance_for(labels := np.repeat([0, 1], sizes))
        assert bool(model.class_margins) == has_margins
    model.fit(np.zeros((11, 1, 1, 1), "float32"), labels, shuffle=False, verbose=0)
    assert not model.class_margins


def convolutional(shape=(8, 8, 3), is_nested=False):
    trunk = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.GlobalAveragePooling2D()]
    trunk = [keras.Sequential(trunk)] if is_nested else trunk
    head = [layers.BatchNormalization(), layers.Dense(3)]
    return keras.Sequential([keras.Input(shape), *trunk, *head])


@pytest.mark.parametrize(
    ("options", "linf", "kinds"),
    [
        ({}, 4 / 255, [None]),
        ({"shape": (None, None, 1)}, 4 / 255, [None]),
        ({}, 0.3, ["pooled", "pooled"]),
        ({"is_nested": True}, 4 / 255, ["pooled", "pooled"]),
    ],
)
def test_convert_gives_the_branches_and_gates_of_the_threat(options, linf, kinds):
    own = convolutional(**options)
    gated = gbn.convert(own, threat=gbn.ThreatModel(linf=linf))
    assert [(each.num_domains, each.gate_kind) for each in gated_layers(gated)] == [
        (2, kind) for kind in kinds
    ]
    images = batch(shape=(8, 8, own.input_shape[-1]))[0]
    np.testing.assert_allclose(gated(images), own(images), atol=1e-5)


def test_an_architecture_gets_the_gates_of_its_images():
    digits, photos = (gbn.models.lenet((28, 28, channels), 2) for channels in (1, 3))
    assert [each.gate_kind for each in gated_layers(digits)] == ["pooled", "pooled"]
    assert len(gated_layers(photos)) == 1 and photos.get_layer("noise_gate")


@pytest.mark.parametrize(
    ("conversion", "linf", "method", "tied_share"),
    [
        (None, 4 / 255, "Fast", 0),
        (None, 0.3, "AVG", 0),
        ({"num_domains": 2}, 4 / 255, "FastGBN", 0),
        ({"num_domains": 2}, 0.3, "HardenedGBN", 0),
        ({"num_domains": 2, "gates": "pooled"}, 4 / 255, "Fast", 1),
        ({"num_domains": 4}, 0.3, "AVG", 1),
    ],
)
def test_auto_has_a_method_for_any_classifier(conversion, linf, method, tied_share):
    own = convolutional() if conversion is None else gbn.convert(convolutional(), **conversion)
    model = gbn.AdversarialModel(own, gbn.ThreatModel(linf=linf))
    assert model.classifier is own
    assert (type(model.method).__name__, model.method.tied_share) == (method, tied_share)


def test_auto_waits_for_the_images_size_and_a_saved_model_keeps_its_choice(tmp_path):
    model = gbn.AdversarialModel(convolutional((None, None, 3)), gbn.ThreatModel(l1=5))
    model.build((None, 8, 8, 3))
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").method == model.method
    assert not model.method.can_collapse and "one_step" not in model.accuracies


def test_tied_branches_train_as_plain_batch_normalization_does():
    plain, gated = dense_net(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)), gated_net(3)
    for name in (1, -1):
        gated.layers[name].set_weights(plain.layers[name].get_weights())
    compiled(plain, gbn.methods.Fast()).train_on_batch(*batch())
    compiled(gated, gbn.methods.Fast(tied_share=1)).train_on_batch(*batch())
    for expected, found in zip(plain.layers[2].weights, gated.layers[2].weights, strict=False):
        np.testing.assert_allclose(found, np.tile(expected, (3, 1)), atol=1e-5)
    np.testing.assert_allclose(gated(batch()[0]), plain(batch()[0]), atol=1e-4)


def test_gates_that_come_late_part_the_branches_only_then():
    classifier, spreads = gated_net(), []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: spreads.append(np.ptp(classifier.layers[2].beta, axis=0).max())
    )
    model = compiled(classifier, gbn.methods.FastGBN(tied_share=0.5))
    model.fit(*batch(32), epochs=2, callbacks=[note], verbose=0)
    assert spreads[0] == 0 < spreads[1]


def test_auto_does_not_learn_to_name_the_common_class():
    labels = (np.arange(200) < 10).astype("int32")
    images = np.full((200, *SHAPE), 0.5, "float32")
    classifier = keras.Sequential([keras.Input(SHAPE), layers.Flatten(), layers.Dense(2)])
    model = compiled(classifier, "auto", gbn.ThreatModel(linf=0.001))
    model.fit(images, labels, batch_size=200, epochs=40, verbose=0)
    common, rare = np.array(classifier(images[:1]))[0]
    assert rare - common == pytest.approx(7 * (10**-0.25 - 190**-0.25), abs=0.08)


def test_ramp_blends_only_in_a_long_run():
    def trained(epochs, **options):
        classifier = dense_net()
        stop = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: setattr(model, "stop_training", True)
        )
        model = compiled(classifier, gbn.methods.RAMP(steps=1, **options), THREAT)
        model.fit(*batch(), epochs=epochs, callbacks=[stop], verbose=0)
        return flat_weights(classifier)

    unblended = trained(3, projection=False)
    np.testing.assert_allclose(trained(3), unblended, atol=1e-6)
    assert np.abs(trained(80) - unblended).max() > 1e-3


@pytest.mark.parametrize(
    "head",
    [
        lambda: [layers.Flatten(), layers.Dense(1, "sigmoid")],
        lambda: [layers.Flatten(), keras.Sequential([layers.Dense(3), layers.Softmax()])],
        lambda: [layers.Conv2D(3, 6), layers.Reshape((3,)), layers.Activation("softmax")],
    ],
)
def test_a_new_last_layer_gives_logits_of_the_old_features(head):
    old = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(4, 3), *head()])
    new, images = with_new_last_layer(old, 5), batch(shape=(8, 8, 3))[0]
    features, (kernel, bias) = np.reshape(old.layers[0](images), (12, -1)), new.get_weights()[-2:]
    np.testing.assert_allclose(new(images), features @ kernel.reshape(-1, 5) + bias, atol=1e-5)


def test_a_last_layer_behind_which_a_function_stays_is_not_replaced():
    images = keras.Input((4,))
    old = keras.Model(images, keras.ops.softmax(layers.Dense(3)(images)))
    with pytest.raises(gbn.InputError, match="Give it a last layer with 5"):
        with_new_last_layer(old, 5)


def test_frozen_gated_layers_train_the_network_that_infers():
    classifier, (images, labels) = gated_net(3), batch()
    classifier.layers[2].beta.assign(np.arange(24).reshape(3, 8) / 8)
    classifier.layers[2].trainable = False
    expected = keras.losses.sparse_categorical_crossentropy(labels, classifier(images), True)
    model = compiled(classifier, "auto", gbn.ThreatModel(linf=1e-7))
    loss = model.train_on_batch(images, labels, return_dict=True)["loss"]
    assert loss == pytest.approx(np.mean(expected), abs=1e-4)
