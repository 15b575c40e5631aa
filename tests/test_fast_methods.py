"""One-gradient training, its collapse guard, and what is said of the gates."""

import re
import warnings
from dataclasses import dataclass

import keras
import numpy as np
import pytest
from keras import layers, ops

import gbn_keras as gbn
from gbn_keras.analysis.features import normalization_layers
from gbn_keras.fitting.collapse import has_collapsed
from gbn_keras.fitting.gate_tally import GateTally
from gbn_keras.fitting.steps import make_step
from gbn_keras.layers.gates import FineDetail
from gbn_keras.methods import Fast, FastGBN
from tests.helpers import ORDERS, batch, compiled, dense_net, flat_weights, gated_net, lengths
from training.recipes import Recipe
from training.runs.assembly import make_method
from training.runs.precision import in_precision

SHAPE = (16, 16, 3)
THREAT = gbn.ThreatModel.for_images(SHAPE, 8 / 255)
ALWAYS_FIRST = keras.initializers.Constant([5, 0])


def test_radii_of_like_strength_are_the_usual_ones():
    cifar = gbn.ThreatModel.for_images((32, 32, 3), 8 / 255)
    assert cifar.radii == pytest.approx({"l1": 12.047, "l2": 0.5217, "linf": 8 / 255}, rel=1e-3)
    imagenet = gbn.ThreatModel.for_images((224, 224, 3))
    assert imagenet.radii == pytest.approx({"l1": 295.2, "l2": 1.826, "linf": 4 / 255}, rel=1e-3)
    for shape, linf in (((32, 32), 0.1), ((None, 32, 3), 0.1), (SHAPE, 8), (SHAPE, 0)):
        with pytest.raises(gbn.InputError):
            gbn.ThreatModel.for_images(shape, linf)


def linear_case(method, count=64, threat=THREAT, number=0, lead=0.0):
    """Mid-grey images, their examples and domains, and the loss's slope."""
    head = layers.Dense(2, bias_initializer=keras.initializers.Constant([lead, 0]))
    model = keras.Sequential([keras.Input(SHAPE), layers.Flatten(), head])
    slope = (model.layers[1].kernel.numpy() @ [-1, 1]).reshape(SHAPE)
    images = np.full((count, *SHAPE), 0.5, "float32")
    step = make_step(compiled(model, method, threat), (images, np.zeros(count, "int32")), number)
    ((found, domains),) = method.examples(step).values()
    return images, np.array(found), np.array(domains), slope


def test_each_image_takes_the_steepest_step_of_its_own_norm():
    images, found, domains, slope = linear_case(Fast(noise=0, l1_steps=1, highest_spike=0.5))
    assert np.bincount(domains).tolist() == [8, 24, 8, 24]
    change = found - images
    assert not change[domains == 0].any()
    for norm, radius in THREAT.radii.items():
        rows = domains == THREAT.domain(norm)
        np.testing.assert_allclose(lengths(norm, found[rows], images[rows]), radius, rtol=1e-4)
    np.testing.assert_allclose(change[domains == 3][0], THREAT.linf * np.sign(slope), atol=1e-6)
    np.testing.assert_allclose(
        change[domains == 2][0], THREAT.l2 * slope / np.linalg.norm(slope), atol=1e-6
    )
    for sparse in change[domains == 1]:
        assert np.abs(slope[sparse != 0]).min() > np.abs(slope[sparse == 0]).max()
        assert (sparse * slope >= 0).all()
    assert len({np.count_nonzero(each) for each in change[domains == 1]}) > 5


@pytest.mark.parametrize("count", [1, 7, 64])
@pytest.mark.parametrize(("lead", "l1_radii"), [(10, 2.4), (-10, 0.8)])
def test_l1_steps_go_on_only_while_an_image_is_right(lead, l1_radii, count):
    method = Fast(noise=0, highest_spike=0.125)  # Three spikes fit on a mid-grey pixel.
    for number in range(3):
        images, found, domains, _ = linear_case(method, count, number=number, lead=lead)
        assert not (found - images)[domains == 0].any()
        for norm, radius in THREAT.radii.items():
            sizes = np.linalg.norm((found - images).reshape(count, -1), ORDERS[norm], axis=1)
            expected = radius * (l1_radii if norm == "l1" else 1)
            np.testing.assert_allclose(sizes[domains == THREAT.domain(norm)], expected, rtol=1e-3)


@pytest.mark.parametrize("steps", [1, 3])
def test_dense_l1_steps_follow_the_gradient_less_a_threshold(steps):
    """That is the projection onto an l1 ball (Duchi et al., 2008), away from the box's faces."""
    method = Fast(noise=0, reach=0.5, l1_steps=steps, dense_l1=True)
    images, found, domains, slope = linear_case(method, lead=10)
    rows = domains == THREAT.domain("l1")
    np.testing.assert_allclose(lengths("l1", found[rows], images[rows]), THREAT.l1, rtol=1e-3)
    for change in (found - images)[rows]:
        moved, size = change != 0, np.abs(slope)
        assert (change * slope >= 0).all()
        gain, offset = np.polyfit(size[moved], np.abs(change[moved]), 1)
        np.testing.assert_allclose(np.abs(change), np.maximum(gain * size + offset, 0), atol=1e-4)
        if steps == 1:
            spike = (gain * np.linalg.norm(slope)) ** 2 / THREAT.l1
            assert 0.099 < spike < 1.001


@pytest.mark.parametrize("dense_l1", [False, True])
def test_the_collapse_guard_watches_the_kind_of_l1_step_that_is_trained_on(dense_l1):
    model = keras.Sequential([keras.Input(SHAPE), layers.Flatten(), layers.Dense(2)])
    images, method = np.full((8, *SHAPE), 0.5, "float32"), Fast(dense_l1=dense_l1)
    step = make_step(compiled(model, method, THREAT), (images, np.zeros(8, "int32")), 0)
    found = np.array(method.one_step_examples(step)[0])
    assert (lengths("l1", found, images) <= 1.001 * THREAT.l1).all()
    for change in np.abs(found - images):
        # Spikes have one height, but for the last. Dense steps are as varied as the gradient.
        assert (len(np.unique(change[change > 0].round(5))) > 2) == dense_l1


@pytest.mark.parametrize("count", [1, 7, 64])
def test_the_midpoint_step_follows_the_gradient_halfway_along_the_first(count):
    waves = layers.Lambda(lambda pixels: ops.sin(150 * pixels))
    head = layers.Dense(2, kernel_initializer=keras.initializers.Constant([0, 0.001]))
    model = keras.Sequential([keras.Input(SHAPE), waves, layers.Flatten(), head])
    images = np.random.default_rng(0).uniform(0.1, 0.9, (count, *SHAPE)).astype("float32")
    middle = images + THREAT.linf / 2 * np.sign(np.cos(150 * images))
    slope = np.cos(150 * middle)

    def examples(number, **options):
        method = Fast(noise=0, **options)
        step = make_step(compiled(model, method, THREAT), (images, np.zeros(count, int)), number)
        return map(np.array, method.examples(step)["mixed"])

    changed = 0
    for number in range(4):
        (first, _), (found, domains) = examples(number), examples(number, midpoint=True)
        rows = domains == THREAT.domain("linf")
        np.testing.assert_array_equal(found[~rows], first[~rows])
        error = (found - images - THREAT.linf * np.sign(slope))[rows]
        assert np.abs(error[np.abs(slope[rows]) > 1e-3]).max(initial=0) < 1e-6
        changed += np.count_nonzero(found != first)
    assert changed


def test_a_method_stored_by_an_earlier_release_keeps_its_one_l1_step():
    config = FastGBN().get_config()
    assert FastGBN.from_config(config) == FastGBN()
    del config["l1_steps"], config["highest_spike"]
    assert FastGBN.from_config(config) == FastGBN(l1_steps=1, highest_spike=0.5)
    stored = Recipe(method="fast", linf=0.1, data_rules=1)
    assert (make_method(stored).l1_steps, make_method(stored).highest_spike) == (1, 0.5)
    assert make_method(Recipe(method="fast", linf=0.1)).l1_steps == 3


@pytest.mark.parametrize("norm", ORDERS)
def test_noise_has_the_size_asked_for(norm):
    threat = gbn.ThreatModel(**{norm: THREAT.radii[norm]})
    images, found, *_ = linear_case(Fast(noise=2, reach=0, clean_share=0), threat=threat)
    sizes = np.linalg.norm((found - images).reshape(64, -1), ORDERS[norm], axis=1)
    assert sizes.mean() == pytest.approx(2 * THREAT.radii[norm], rel=0.1)


def test_batches_of_one_still_meet_every_norm():
    seen = {int(linear_case(Fast(clean_share=0.2), 1, number=step)[2][0]) for step in range(30)}
    assert seen == {0, 1, 2, 3}


def test_an_image_is_attacked_and_trained_through_the_same_branch():
    method, domains = FastGBN(misrouting=0.5), np.arange(2000, dtype="int32") % 4
    step = make_step(compiled(gated_net(), method), batch(), 3)
    route = np.array(method.route(step, domains))
    np.testing.assert_array_equal(method.mixture(step, np.eye(4)[domains], None), np.eye(4)[route])
    table = np.histogram2d(domains, route, 4)[0] / 500
    np.testing.assert_allclose(table, 0.5 * np.eye(4) + 0.125, atol=0.06)


def test_the_radii_grow_over_a_share_of_the_run():
    @dataclass(frozen=True, kw_only=True)
    class Noting(Fast):
        def loss(self, step, logits):
            return step.warmup + 0 * logits["mixed"][:, 0]

    model = compiled(dense_net(), Noting(warmup_share=0.5))
    shares = model.fit(*batch(), epochs=4, verbose=0).history["loss"]
    np.testing.assert_allclose(shares, [0.25, 0.75, 1, 1])


@pytest.mark.parametrize(
    "options",
    [{"noise": -1}, {"clean_share": 1}, {"misrouting": 2}, {"l1_steps": 0}, {"highest_spike": 2}],
)
def test_bad_options_are_named(options):
    with pytest.raises(gbn.InputError, match=next(iter(options))):
        FastGBN(**options)


def trap_model():
    """Class 0 leads by 1. With `trap` on, it loses around a first pixel of 0.55.

    One step of 0.1 jumps over that place, and short steps fall into it.
    """
    hidden, head = layers.Dense(3, "relu", trainable=False), layers.Dense(2)
    model = keras.Sequential([keras.Input((1, 2, 1)), layers.Flatten(), hidden, head])
    hidden.set_weights([np.array([[1, 1, 1], [0, 0, 0]]), np.array([-0.3, -0.56, -0.6])])

    def set_trap(is_on, lead=1.0):
        slopes = [10, -30, 20] if is_on else [0, 0, 0]
        head.set_weights([np.array([[0, 0, 0], slopes]).T, np.array([lead + 1.2 * is_on, 0])])

    return model, set_trap


@pytest.mark.parametrize("has_validation", [True, False])
@pytest.mark.parametrize(("traps", "kept_epoch"), [((0, 0, 1, 1), 2), ((0, 1, 0, 0), None)])
def test_a_collapse_is_told_and_the_last_good_weights_stay(traps, kept_epoch, has_validation):
    classifier, set_trap = trap_model()
    weights = []

    def begin(epoch, logs):
        set_trap(traps[epoch], lead=1 + epoch / 100)
        weights.append(flat_weights(classifier))

    model = compiled(classifier, "fast", gbn.ThreatModel(linf=0.1), rate=0.0)
    data = np.full((32, 1, 2, 1), 0.5, "float32"), np.zeros(32, "int32")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        history = model.fit(
            *data,
            epochs=4,
            validation_data=data if has_validation else None,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=begin)],
            verbose=0,
        ).history
    told = [str(each.message) for each in said if "collapsed" in str(each.message)]
    np.testing.assert_array_equal(flat_weights(classifier), weights[(kept_epoch or 4) - 1])
    assert len(told) == bool(kept_epoch) and all("weights of epoch 2" in each for each in told)
    assert any(name.startswith("val_") for name in history) == has_validation


@pytest.mark.parametrize(
    ("one_step", "iterative", "before", "images", "expected"),
    [
        (0.6, 0.05, 0, 100, True),
        (0.22, 0, 0.12, 100, True),
        (0.22, 0, 0, 100, False),  # weak so far
        (0.55, 0.4, 0.45, 100, False),
        (0.9, 0.6, 0.5, 100, False),
        (0.5, 0, 0.5, 6, False),  # three images
    ],
)
def test_what_counts_as_a_collapse(one_step, iterative, before, images, expected):
    assert has_collapsed(one_step, iterative, before, images) == expected


def test_each_gate_is_scored_and_dead_or_guessing_ones_are_named():
    domains, random = np.array([0] * 300 + [1] * 100, "int32"), np.random.default_rng(0)
    knowing = np.eye(2)[domains]
    tally = GateTally(gates=3, domains=2)
    gates = [
        knowing,
        np.tile([1.0, 0], (400, 1)),
        np.tile(np.eye(2), (200, 1)) * random.random((400, 1)),
    ]
    tally.count(domains, [ops.cast(each, "float32") for each in gates])
    assert tally.accuracies() == [1, 0.5, 0.5]
    assert (
        "dead, with one answer for every image: gate 1; at chance, near 50%: gate 2)"
        in tally.warning()
    )


def smooth_photos(count):
    coarse = np.random.default_rng(0).uniform(0.1, 0.9, (count, 2, 2, 3)).astype("float32")
    return np.array(ops.image.resize(coarse, SHAPE[:2]))


def test_fine_detail_is_its_formula():
    images = np.random.default_rng(0).random((3, 5, 6, 3), "float32") * 0.1
    detail = np.diff(np.diff(images.astype("float64"), axis=1), axis=2)
    sizes = np.stack([np.abs(detail.mean(-1)), detail.std(-1)], axis=-1)
    shares = [(1 / (1 + (height / 255 / sizes) ** 4)).mean((1, 2)) for height in (1, 4, 16, 64)]
    np.testing.assert_allclose(FineDetail()(images), np.log(np.hstack(shares) + 1e-4), atol=1e-3)


@pytest.mark.parametrize(("gates", "learns"), [("noise", True), ("pooled", False)])
def test_on_photos_the_noise_gate_learns_and_a_pooled_one_is_warned_of(gates, learns, capsys):
    plain = keras.Sequential([
        keras.Input(SHAPE), layers.Rescaling(2.0), layers.Conv2D(4, 4, 4),
        layers.BatchNormalization(), layers.Flatten(), layers.Dense(2),
    ])  # fmt: skip
    model = gbn.AdversarialModel(gbn.convert(plain, gates=gates), THREAT, "gbn-fast", seed=0)
    model.compile(keras.optimizers.Adam(0.01))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        history = model.fit(smooth_photos(640), np.arange(640) % 2, epochs=4, verbose=2).history
    (accuracy,) = model.gate_accuracies
    assert accuracy > 0.85 if learns else accuracy < 0.3
    assert any("cannot tell the kinds" in str(each.message) for each in said) != learns
    assert f"(chance is 25%): 0: {accuracy:.0%}." in capsys.readouterr().out
    assert {"clean_accuracy", "l1_accuracy", "l2_accuracy", "linf_accuracy"} < set(history)


def test_the_noise_gate_reads_exact_pixels_under_mixed_precision():
    classifier = gbn.models.backbone("resnet18", SHAPE, 2, weights=None, stages=1)

    def gate_logits():
        with gbn.routing() as seen:
            classifier(smooth_photos(4))
        return seen.gate_logits[0]

    exact = gate_logits()
    classifier = in_precision(classifier, "mixed_bfloat16")
    assert classifier.get_layer("conv1").compute_dtype == "bfloat16"
    np.testing.assert_array_equal(gate_logits(), exact)


def test_the_analyses_leave_out_the_normalization_inside_a_gate():
    classifier = gbn.models.backbone("resnet18", SHAPE, 2, weights=None, stages=1)
    names = [layer.name for layer in normalization_layers(classifier)]
    assert names == ["bn1", *(f"layer1_{block}_bn{n}" for block in (0, 1) for n in (1, 2))]


@pytest.mark.parametrize(("clean_share", "count"), [(0, 32), (0.125, 2)])
def test_a_batch_that_lacks_a_domain_leaves_later_statistics_sound(clean_share, count):
    later = layers.BatchNormalization(momentum=0, name="later")
    stack = [layers.BatchNormalization(), later, layers.GlobalMaxPooling2D(), layers.Dense(2)]
    classifier = gbn.convert(keras.Sequential([keras.Input(SHAPE), *stack]), threat=THREAT)
    model = compiled(classifier, FastGBN(clean_share=clean_share, misrouting=1), THREAT, rate=0.0)
    images = np.random.default_rng(0).uniform(size=(count, *SHAPE)).astype("float32")
    for _ in range(4):
        model.train_on_batch(images, np.zeros(count, int))
        # Every branch gives features of at most about unit variance.
        assert classifier.get_layer("later").moving_variance.numpy().max() < 2


@pytest.mark.parametrize("clean_share, count, kinds", [(0, 32, 3), (0.125, 1, 1), (0.125, 32, 4)])
def test_a_kind_of_example_that_an_epoch_lacks_has_no_accuracy(clean_share, count, kinds, capsys):
    head = layers.Dense(2, kernel_initializer="zeros", bias_initializer=ALWAYS_FIRST)
    classifier = keras.Sequential([keras.Input(SHAPE), layers.Flatten(), head])
    model = compiled(classifier, Fast(clean_share=clean_share), THREAT, rate=0.0)
    history = model.fit(np.full((count, *SHAPE), 0.5), np.zeros(count, int), verbose=2).history
    accuracies = {name: values for name, values in history.items() if name.endswith("_accuracy")}
    assert list(accuracies.values()) == [[1]] * kinds
    assert set(re.findall(r"\w+_accuracy", capsys.readouterr().out)) == set(accuracies)
