"""The record, and what follows from it."""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy import optimize, stats

import gbn_keras as gbn
from gbn_keras.evaluation import jobs, runner
from gbn_keras.evaluation.record import Record
from tests.helpers import SHAPE, batch, classes, dense_net, lengths
from tests.linear import largest_gain, linear_classifier

LINF, THREAT = gbn.ThreatModel(linf=0.05), gbn.ThreatModel(l1=0.5, l2=0.2, linf=0.05)
PIXELS = (batch(40)[0] * 255).round().astype("uint8")
IMAGES = PIXELS / np.float32(255)


@pytest.fixture(scope="module")
def net():
    """In a wrap, which keeps its traces from one evaluation to the next."""
    model = dense_net()
    return gbn.wrap(model), IMAGES, classes(model, IMAGES)


@pytest.fixture
def work(monkeypatch):
    """Each (attack, image) that is worked on."""
    done, run = [], jobs.Job.run

    def noting(job, evaluation, rows, *arguments):
        done.extend((job.attack.norm, job.key(0), row) for row in rows.tolist())
        return run(job, evaluation, rows, *arguments)

    monkeypatch.setattr(jobs.Job, "run", noting)
    return done


def test_a_repeat_does_only_the_missing_work(net, tmp_path, work):
    model, images, labels = net
    first = gbn.evaluate(model, images[:20], labels[:20], LINF, "quick", record=tmp_path)
    count = len(work)
    again = gbn.evaluate(model, images[:20], labels[:20], LINF, "quick", record=tmp_path)
    assert len(work) == count > 0 and again.to_dict() == first.to_dict()
    np.testing.assert_array_equal(again.adversarial["linf"], first.adversarial["linf"])
    more = gbn.evaluate(*net, LINF, "standard", record=tmp_path)
    assert len(work) == len(set(work)) > count
    assert (more.survives["linf"] == gbn.evaluate(*net, LINF).survives["linf"]).all()
    fewer = gbn.evaluate(model, images[:9], labels[:9], LINF, "pgd", record=tmp_path)
    assert (fewer.survives["linf"] == more.survives["linf"][:9]).all()


def test_examples_count_at_any_radius_that_holds_them(net, tmp_path):
    wide = gbn.evaluate(*net, gbn.ThreatModel(linf=0.1), "quick", record=tmp_path)
    narrow = gbn.evaluate(*net, LINF, "pgd", record=tmp_path)
    found = wide.smallest_radius["linf"]
    assert not narrow.survives["linf"][found <= 0.05].any()
    assert narrow.attacks[-1].name == "earlier" and narrow.attacks[-1].accuracy == narrow.union
    assert any("from another suite, version, radius or seed" in note for note in narrow.notes)
    assert not any("another suite" in note for note in wide.notes)
    assert (lengths("linf", narrow.adversarial["linf"], IMAGES) <= 0.05).all()
    assert (narrow.survives["linf"] == (narrow.smallest_radius["linf"] > 0.05)).all()


def test_a_kill_loses_one_batch_and_changes_nothing(net, tmp_path, work, monkeypatch):
    whole = gbn.evaluate(*net, LINF, "quick")
    unbroken, store, batches = len(work), runner.Runner._store, []

    def dying(self, stage, job, rows, found):
        batches.append(rows)
        if len(batches) == 3:
            raise KeyboardInterrupt
        store(self, stage, job, rows, found)

    monkeypatch.setattr(runner.Runner, "_store", dying)
    with pytest.raises(KeyboardInterrupt):
        gbn.evaluate(*net, LINF, "quick", record=tmp_path)
    assert gbn.evaluate(*net, LINF, "quick", record=tmp_path).to_dict() == whole.to_dict()
    assert len(work) == 2 * unbroken + len(batches[2])


def test_another_model_other_data_and_a_newer_format_are_refused(net, tmp_path):
    model, images, labels = net
    before = gbn.evaluate(*net, LINF, "pgd", record=tmp_path).to_dict()
    nudged = dense_net()
    nudged.layers[-1].bias.assign([0, 1e-6, 0])
    for arguments, message in [
        ((nudged, images, labels), "another model: its weights"),
        ((dense_net(activation="softmax"), images, labels), "another model"),
        ((gbn.wrap(dense_net(), mean=0.1), images, labels), "another model"),
        ((model, images[::-1], labels[::-1]), "other data: image 0"),
        ((model, images, np.r_[labels[:7], labels[7:] % 2 + 0 * labels[7:]]), "other data"),
    ]:
        with pytest.raises(gbn.InputError, match=message):
            gbn.evaluate(*arguments, LINF, "pgd", record=tmp_path)
    assert (
        gbn.evaluate(dense_net(), PIXELS, labels, LINF, "pgd", record=tmp_path).to_dict() == before
    )
    held = Record(tmp_path)
    with pytest.raises(gbn.InputError, match="in use"):
        gbn.evaluate(*net, LINF, "pgd", record=tmp_path)
    held.close()
    (tmp_path / "record.sqlite").write_bytes(b"rubbish" * 99)
    with pytest.raises(gbn.InputError, match="damaged"):
        gbn.evaluate(*net, LINF, "pgd", record=tmp_path)
    (tmp_path / "record.json").write_text('{"format": 3}')
    with pytest.raises(gbn.InputError, match=r"format 3.*Upgrade"):
        gbn.evaluate(*net, LINF, "pgd", record=tmp_path)


def test_a_change_that_only_the_examples_show_is_refused(net, tmp_path):
    def memorising(x):
        """The same answers on the images and the probes, but none of the mistakes near them."""
        is_image = ops.max(ops.abs(x[:, None] - IMAGES), axis=(2, 3, 4)) < 0.06
        nearest = ops.take(IMAGES, ops.argmax(ops.cast(is_image, "int32"), axis=1), axis=0)
        return net[0].model(ops.where(ops.any(is_image, axis=1)[:, None, None, None], nearest, x))

    gbn.evaluate(lambda x: net[0].model(x), *net[1:], LINF, "pgd", record=tmp_path)
    with pytest.raises(gbn.InputError, match="its examples no longer fool"):
        gbn.evaluate(memorising, *net[1:], LINF, "none", record=tmp_path)


def test_a_budget_says_what_was_left_and_a_repeat_goes_on(net, tmp_path, monkeypatch):
    ticks = iter(range(10**9))
    with monkeypatch.context() as patched:
        patched.setattr(runner.backend, "has_spare_cores", lambda: False)
        patched.setattr(runner.time, "monotonic", lambda: next(ticks))
        short = gbn.evaluate(*net, THREAT, "quick", record=tmp_path, minutes=3.5)
    assert short.warnings[0].startswith("Time ran out") and "in l1: " in short.warnings[0]
    first_stages = [row.attacked for row in short.attacks if row.name == "shrinking-pgd"]
    assert first_stages == [40] * 3 and "square" in {each["name"] for each in short.untried}
    rest = gbn.evaluate(*net, THREAT, "quick", record=tmp_path)
    assert rest.untried == [] and rest.union <= short.union < 1
    never = gbn.evaluate(*net, LINF, "quick", minutes=1e-9)
    assert never.unattacked == 40 and "40 images" in never.warnings[0]


def test_an_attack_that_time_ran_out_for_gets_no_figure_of_its_own(net, monkeypatch):
    run, clock = jobs.Job.run, [0]

    def slow_after_pgd(job, *arguments):
        clock[0] += 3600 * (not isinstance(job.attack, gbn.attacks.PGD))
        return run(job, *arguments)

    monkeypatch.setattr(jobs.Job, "run", slow_after_pgd)
    monkeypatch.setattr(runner.time, "monotonic", lambda: clock[0])
    report = gbn.evaluate(*net, LINF, "paper", minutes=1)
    stored = report.to_dict()
    assert {"fgsm", "spsa", "autoattack"} <= {each["name"] for each in report.untried}
    assert stored["norms"]["linf"]["attacks"] == {"pgd": report.union}
    assert stored["fully_attacked"] == {"examples": 0, "union": None, "interval": None}
    assert "linf pgd" in str(report) and "all attacks" not in str(report)


def test_the_smallest_radius_of_a_linear_model_is_the_closed_form():
    random = np.random.default_rng(0)
    kernel = random.normal(size=(20, 7)) * random.uniform(0.3, 2, 7)
    kernel -= kernel.mean(0)
    model, images = linear_classifier(kernel, np.zeros(7), SHAPE), IMAGES[:12]
    labels = classes(model, images)
    labels[0] = (labels[0] + 1) % 7
    report = gbn.evaluate(model, images, labels, suite="none", curves=True)

    def exact(norm, image, label):
        def lead(radius):
            gaps = (kernel - kernel[:, [label]]).T[np.arange(7) != label]
            return max(gap @ image + largest_gain(gap, image, norm, radius) for gap in gaps)

        return optimize.brentq(lead, 1e-9, 20)

    for norm, found in report.smallest_radius.items():
        expected = [
            exact(norm, *pair) for pair in zip(images.reshape(12, -1)[1:], labels[1:], strict=True)
        ]
        assert found[0] == 0 and (found[1:] >= np.array(expected) * 0.9999).all()
        np.testing.assert_allclose(found[1:], expected, rtol=0.02)
    assert len(report.smallest_radius) == 3


@pytest.mark.parametrize("suite", ["quick", "pgd"])
def test_eight_bit_examples_are_whole_levels_in_the_ball_that_fool(net, suite):
    model, _, labels = net
    report = gbn.evaluate(model, PIXELS, labels, THREAT, suite, eight_bit=True)
    exact = gbn.evaluate(*net, THREAT, suite)
    for norm, found in report.adversarial.items():
        saved = (found * 255).round().astype("uint8")
        np.testing.assert_array_equal(saved / np.float32(255), found)
        assert (lengths(norm, saved, PIXELS) <= 255 * THREAT.radii[norm]).all()
        assert ((classes(model, found) == labels) == report.survives[norm]).all()
        assert report.by_norm[norm] <= exact.by_norm[norm] + 2 / 40 < 1


def test_a_thin_change_is_gathered_into_whole_levels():
    """Spread evenly it is a fifth of a level, which rounds to nothing."""
    model = linear_classifier(
        np.outer(np.ones(400), [0, 1]), np.array([15 / 255, -400 * 128 / 255]), (20, 20, 1)
    )
    pixels, threat = np.full((1, 20, 20, 1), 128, "uint8"), gbn.ThreatModel(l1=16 / 254, l2=4 / 254)
    assert gbn.evaluate(model, pixels, [0], threat, "quick", eight_bit=True).by_norm == {
        "l1": 0,
        "l2": 0,
    }


def test_a_surrogate_lends_its_gradients_to_a_black_box(net):
    model, images, labels = net
    other = dense_net()
    other.set_weights([each * 1.3 + 0.02 for each in model.get_weights()])
    box = gbn.BlackBox(lambda x: np.array(model(x)))
    report = gbn.evaluate(box, images, labels, LINF, "quick", surrogate=other)
    assert report.attacks[1].access == "transfer" or report.attacks[0].access == "transfer"
    assert report.attacks[0].added > 0 and report.union == gbn.evaluate(*net, LINF, "quick").union
    for wrong, message in [(dense_net(None, 4), "4 classes"), (box, "no gradients")]:
        with pytest.raises(gbn.InputError, match=message):
            gbn.evaluate(*net, LINF, "quick", surrogate=wrong)


def test_a_random_model_is_attacked_by_its_mean_and_scored_by_a_vote(net):
    model, images, labels = net[0].model, *net[1:]

    def noisy(x):
        # The noise swamps each gradient, and barely moves the answer.
        scrambled = (x - ops.stop_gradient(x)) * tf.random.normal(tf.shape(x), stddev=3)
        return model(x + scrambled + tf.random.normal(tf.shape(x), stddev=0.003))

    noisy = gbn.wrap(noisy)
    report = gbn.evaluate(noisy, images, labels, LINF, "quick")
    assert any("most often in 15 passes" in note for note in report.notes)
    assert abs(report.union - gbn.evaluate(*net, LINF, "quick").union) <= 2 / 40
    ran = gbn.evaluate(noisy, images[:1], labels[:1], gbn.ThreatModel(linf=0.5), "autoattack")
    assert any("most often in 15 passes" in note for note in ran.notes) and ran.union == 0
    assert [row.name for row in ran.attacks if "samples" in str(row.settings)] == [
        "apgd-ce",
        "apgd-t",
        "fab-t",
    ]

    def coin(x):
        return ops.pad(
            tf.random.normal((tf.shape(x)[0], 1)) - 0.5 + 0 * x[:, 0, 0], [(0, 0), (1, 0)]
        )

    many = np.tile(images, (5, 1, 1, 1))
    clean = gbn.evaluate(coin, many, np.zeros(200), LINF, "none").clean
    assert clean == pytest.approx(stats.binom.sf(7, 15, stats.norm.cdf(0.5)), abs=0.06)


def rounded_inside(model):
    hidden = layers.Lambda(lambda x: ops.round(20 * x) / 20)
    return keras.Sequential([keras.Input(SHAPE), *model.layers[:2], hidden, *model.layers[2:]])


@pytest.mark.parametrize("form", ["keras", "onnx", "saved_model", "torch"])
def test_rounding_inside_a_model_is_gone_through_in_every_form(net, form, tmp_path):
    model = rounded_inside(net[0].model)
    labels = classes(model, IMAGES)
    if form == "torch":
        torch = pytest.importorskip("torch")
        first, shift, second, bias = map(torch.tensor, model.get_weights())

        class Module(torch.nn.Module):
            def forward(self, x):
                return ((20 * (x.flatten(1) @ first + shift)).round() / 20).tanh() @ second + bias

        model = Module()
    elif form != "keras":
        model = getattr(gbn.export, f"to_{form}")(model, tmp_path / f"model.{form}")
    report = gbn.evaluate(model, IMAGES, labels, LINF, "quick")
    through = sum(row.added for row in report.attacks if row.name.startswith("straight-through"))
    assert through >= 40 * (1 - gbn.evaluate(*net, LINF, "quick").union) - 3 > 0


@pytest.mark.parametrize("form", ["keras", "onnx", "saved_model", "torch"])
def test_a_dead_unit_is_found_in_every_form(form, tmp_path):
    """Class 1 needs the pixels' sum to rise by 9 of the 10 that the ball allows."""
    stack = [layers.Flatten(), layers.Dense(1, "relu"), layers.Dense(2)]
    model = keras.Sequential([keras.Input((10, 10, 1)), *stack])
    model.set_weights([np.ones((100, 1)), np.array([-59]), np.array([[0, 1]]), np.array([0.1, 0])])
    if form == "torch":
        torch = pytest.importorskip("torch")
        nn = torch.nn
        module = nn.Sequential(nn.Flatten(), nn.Linear(100, 1), nn.ReLU(True), nn.Linear(1, 2))
        for weight, values in zip(module.parameters(), model.get_weights(), strict=True):
            weight.data = torch.tensor(values.T)
        model = module
    elif form != "keras":
        model = getattr(gbn.export, f"to_{form}")(model, tmp_path / f"model.{form}")
    report = gbn.evaluate(
        model, np.full((2, 10, 10, 1), 0.5), [0, 0], gbn.ThreatModel(linf=0.1), "quick"
    )
    assert [row.name for row in report.attacks if row.added] == ["softened"] and report.union == 0


def test_an_honest_model_gets_no_remedy(net):
    standardised = gbn.wrap(net[0].model, scale=2, mean=0.5, std=3)
    for model in (standardised, gbn.models.lenet((16, 16, 1), 3)):
        images = batch(4, model.input_shape[1:])[0]
        report = gbn.evaluate(model, images, classes(model, images), LINF, "quick")
        assert not any("attacks were added" in note for note in report.notes)


def test_a_report_is_a_plain_value(net):
    report = gbn.evaluate(*net, LINF, "pgd")
    copy = pickle.loads(pickle.dumps(report))
    assert copy.adversarial["linf"].shape == IMAGES.shape
    assert json.loads(json.dumps(copy.to_dict())) == report.to_dict()


def test_images_that_other_work_broke_do_not_use_up_a_stages_patience(net, tmp_path):
    model, images, labels = (net[0], np.tile(IMAGES, (3, 1, 1, 1)), np.tile(net[2], 3))
    gbn.evaluate(model, images, labels, LINF, "pgd", record=tmp_path)
    report = gbn.evaluate(model, images, labels, LINF, "quick", record=tmp_path)
    assert report.attacks[-1].added > runner.LEAST_PATIENCE
    assert min(row.attacked for row in report.attacks[:-1]) >= runner.LEAST_PATIENCE


def test_another_random_model_or_black_box_is_refused(net, tmp_path):
    def noisy(shift):
        return lambda x: (
            net[0].model(x) + shift + tf.random.normal((tf.shape(x)[0], 3), stddev=0.01)
        )

    def box(shift):
        return gbn.BlackBox(lambda x: np.array(ops.softmax(20 * net[0].model(x) + shift)))

    for make in (noisy, box):
        folder = tmp_path / make.__name__
        for _ in range(2):
            gbn.evaluate(make(np.zeros(3, "float32")), *net[1:], LINF, "none", record=folder)
        with pytest.raises(gbn.InputError, match="its outputs differ"):
            gbn.evaluate(make(np.float32([0, 0.5, 0])), *net[1:], LINF, "none", record=folder)


def test_curves_of_a_random_model_end_on_examples_that_win_the_vote(net):
    def noisy(x):
        return net[0].model(x) + tf.random.normal((tf.shape(x)[0], 3), stddev=0.02)

    found, exact = (
        gbn.evaluate(model, IMAGES[:6], net[2][:6], LINF, "none", curves=True).smallest_radius[
            "linf"
        ]
        for model in (noisy, net[0])
    )
    np.testing.assert_allclose(found, exact, rtol=0.3, atol=0.01)


def test_scaling_after_preprocessing_keeps_its_sign_and_a_gradient_that_does_not_fit_is_dropped(
    net,
):
    def inverted(x):
        return net[0].model(
            1 - tf.ensure_shape(tf.numpy_function(np.copy, [x], "float32"), x.shape)
        )

    labels = classes(net[0], 1 - IMAGES)
    exact = gbn.evaluate(net[0], 1 - IMAGES, labels, LINF, "quick")
    assert gbn.evaluate(inverted, IMAGES, labels, LINF, "quick").union == exact.union

    def cropped(x):
        return tf.ensure_shape(
            tf.numpy_function(lambda x: x[:, 0, :3, 0], [x], "float32"), (None, 3)
        )

    report = gbn.evaluate(cropped, IMAGES, classes(cropped, IMAGES), LINF, "quick")
    assert report.union < 1 and any("could not be taken" in each for each in report.warnings)
