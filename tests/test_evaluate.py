import dataclasses
import json

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import stats

import gbn_keras as gbn
from gbn_core import names
from gbn_keras import attacks
from gbn_keras.attacks.base import Outcome
from gbn_keras.calling.wrapped import classifier_of
from gbn_keras.evaluation import suites
from gbn_keras.evaluation.suites import Stage, Suite
from gbn_keras.gradients import SoftenedActivations
from tests.helpers import (
    SHAPE,
    batch,
    classes,
    dense_net,
    flat_weights,
    lengths,
    switch_model,
)
from tests.linear import linear_classifier, linear_problem

LINF = gbn.ThreatModel(linf=0.05)


@pytest.fixture(scope="module")
def net():
    model, (images, _) = dense_net(), batch(48)
    return model, images, classes(model, images)


@pytest.fixture(scope="module")
def wrapped(net):
    """A wrap keeps its traces from one evaluation to the next."""
    return gbn.wrap(net[0]), *net[1:]


@pytest.fixture(scope="module")
def baseline(wrapped):
    report = gbn.evaluate(*wrapped, LINF, "pgd")
    assert 0.2 < report.union < 0.9
    return report


def after(function, model):
    return keras.Sequential([keras.Input(SHAPE), model, layers.Lambda(function)])


def mentions(lines, words):
    return any(words in line for line in lines)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scripted(attacks.Attack):
    change: object
    label: str

    def settings(self):
        return {"label": self.label}

    def cost(self, classifier):
        return 1

    def run(self, classifier, images, labels, on_progress, hints):
        return Outcome(self.change(images.copy()))


def scripted(monkeypatch, changes, is_cascade=True, most_examples=None):
    def stages(norm, radius, traits):
        return [
            Stage(
                name,
                (Scripted(norm, radius, change=change, label=name),),
                most_examples=(most_examples or {}).get(name),
            )
            for name, change in changes[norm].items()
        ]

    monkeypatch.setitem(suites.SUITES, "scripted", Suite(1, stages, is_cascade))


def threshold_problem():
    """Class 1 once the first pixel passes 0.5. The second pixel numbers the images."""
    model = linear_classifier(np.array([[0, 1], [0, 0]]), np.array([0.5, 0]), (1, 2, 1))
    images = np.stack([np.full(10, 0.45), np.arange(10) / 10], 1).astype("float32")
    return model, images.reshape(10, 1, 2, 1), np.zeros(10, int)


def push(chosen, to=0.54):
    def change(images):
        images[chosen(np.round(images[:, 1] * 10)), 0] = to
        return images

    return change


def test_the_union_is_each_images_worst_case(monkeypatch):
    halves = {"l2": {"a": push(lambda n: n < 5)}, "linf": {"b": push(lambda n: n >= 5)}}
    scripted(monkeypatch, halves)
    report = gbn.evaluate(*threshold_problem(), gbn.ThreatModel(l2=0.1, linf=0.1), "scripted")
    assert (report.clean, report.by_norm, report.union) == (1, {"l2": 0.5, "linf": 0.5}, 0)


def test_a_clean_error_is_never_robust(monkeypatch):
    scripted(monkeypatch, {"linf": {"a": push(lambda n: n >= 0)}})
    model, images, labels = threshold_problem()
    assert gbn.evaluate(model, images, labels + 1, gbn.ThreatModel(linf=0.1), "scripted").union == 0


@pytest.mark.parametrize(
    ("value", "radius"), [(0.551, 0.1), (1.01, 1.0), (np.nan, 1.0), (np.inf, 1.0)]
)
def test_an_invalid_example_is_no_success(monkeypatch, value, radius):
    scripted(monkeypatch, {"linf": {"cheat": push(lambda n: n >= 0, value)}})
    assert gbn.evaluate(*threshold_problem(), gbn.ThreatModel(linf=radius), "scripted").union == 1


def test_without_a_cascade_each_attack_gets_every_image(monkeypatch):
    changes = {
        "a": push(lambda n: n % 2 == 0),
        "b": push(lambda n: n < 3),
        "slow": push(lambda n: n >= 3),
    }
    scripted(monkeypatch, {"linf": changes}, is_cascade=False, most_examples={"slow": 4})
    report = gbn.evaluate(*threshold_problem(), gbn.ThreatModel(linf=0.1), "scripted")
    summary = json.loads(json.dumps(report.to_dict()))
    assert summary["norms"]["linf"]["attacks"] == {"a": 0.5, "b": 0.7, "slow": 0.75}
    assert [row.added for row in report.attacks] == [5, 1, 1]
    assert report.union == 0.3
    assert (summary["fully_attacked"]["examples"], summary["fully_attacked"]["union"]) == (4, 0)
    assert mentions(report.notes, "only the first 4 of 10")
    printed = " ".join(str(report).split())
    assert "linf slow 75.0% on 4 images all attacks 0.0% on 4 images" in printed
    assert summary["union_interval"] == pytest.approx(
        [stats.beta.ppf(0.025, 3, 8), stats.beta.ppf(0.975, 4, 7)]
    )


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_standard_is_sound_and_tight_on_a_linear_model(norm):
    model, data, distance = linear_problem(norm, 4)
    model = gbn.wrap(model)
    inside, outside = (
        gbn.evaluate(model, *data, gbn.ThreatModel(**{norm: share * distance}))
        for share in (0.999, 1.001)
    )
    assert (inside.clean, inside.union, outside.union) == (1, 1, 0)
    assert inside.warnings == []


def stages_of(suite, norm):
    return suites.SUITES[suite].stages(norm, 0.3, suites.Traits(False, True, False))


def test_the_suites_are_those_that_the_commands_offer():
    assert tuple(suites.SUITES) == names.SUITES


def test_the_papers_suite_holds_the_papers_attacks():
    def named(suite, norm):
        return [stage.name for stage in stages_of(suite, norm)]

    gate_aware = {"forced-branch", "gate-fooling"}
    assert set(named("paper", "l1")) == {"pgd", "bba"} | gate_aware
    assert set(named("paper", "l2")) == {"pgd", "cw", "gaussian-noise", "boundary"} | gate_aware
    assert {"fgsm", "mi-fgsm", "spsa", "nattack", "autoattack"} < set(named("paper", "linf"))
    assert named("paper-full", "l2") == named("paper", "l2")
    assert not any(each.most_examples for each in stages_of("paper-full", "l2"))


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_standard_begins_as_quick_and_repeats_nothing(norm):
    standard, quick = stages_of("standard", norm), stages_of("quick", norm)
    assert standard[: len(quick) - 1] == quick[:-1]
    # The record knows work by its settings, so a stage that repeated another's would do nothing.
    assert len({stage.attacks for stage in standard}) == len(standard)


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_autoattack_has_the_settings_of_the_reference(norm):
    package = pytest.importorskip("pyautoattack", reason="`make test` installs it")
    reference = package.AutoAttack(lambda x: x, norm=norm.capitalize(), eps=0.3, version="standard")
    stages = stages_of("autoattack", norm)
    assert [stage.name for stage in stages] == reference.attacks_to_run
    assert not any(stage.patience or stage.most_examples for stage in stages)
    plain, targeted, fab, square = (stage.attacks[0] for stage in stages)
    for ours, theirs in (
        (plain, reference.apgd),
        (targeted, reference.apgd_targeted),
        (fab, reference.fab),
    ):
        assert (ours.steps, ours.restarts) == (theirs.n_iter, theirs.n_restarts)
    assert targeted.targets == reference.apgd_targeted.n_target_classes
    assert (fab.targets, square.queries) == (
        reference.fab.n_target_classes,
        reference.square.n_queries,
    )


def test_standard_ends_with_apgd_on_every_survivor(wrapped):
    report = gbn.evaluate(*wrapped, LINF)
    rows = {row.name: row for row in report.attacks}
    survivors = report.survives["linf"].sum()
    assert rows["apgd-ce"].attacked == rows["apgd-t"].attacked == survivors > 6
    assert rows["square"].attacked == 6 and report.is_complete


@pytest.mark.parametrize(("to", "names"), [(0.54, ["first", "then"]), (0.46, ["first"])])
def test_a_stage_follows_only_one_that_broke_an_image(monkeypatch, to, names):
    first = Scripted("linf", 0.1, change=push(lambda n: n < 1, to), label="first")
    then = Scripted("linf", 0.1, change=push(lambda n: n < 4), label="then")
    stages = [Stage("first", (first,)), Stage("then", (then,), follows="first")]
    monkeypatch.setitem(suites.SUITES, "two", Suite(1, lambda *_: stages))
    report = gbn.evaluate(*threshold_problem(), gbn.ThreatModel(linf=0.1), "two")
    assert [row.name for row in report.attacks] == names
    assert report.union == (0.6 if "then" in names else 1)


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_every_stage_that_is_followed_comes_earlier(norm):
    earlier = {None}
    for stage in stages_of("standard", norm):
        assert stage.follows in earlier
        earlier.add(stage.name)


def test_a_rows_name_changes_no_figure(wrapped, monkeypatch):
    def found(name, seed=0):
        stage = Stage(name, (attacks.PGD("linf", 0.05, steps=2, step_size=0.02),))
        monkeypatch.setitem(suites.SUITES, "one", Suite(1, lambda *_: [stage]))
        return gbn.evaluate(*wrapped, LINF, "one", seed=seed).adversarial["linf"]

    first = found("a")
    assert (first == found("b")).all() and (first != found("a", seed=1)).any()


def test_a_gradient_that_the_backend_lacks_is_untried(wrapped, monkeypatch):
    monkeypatch.setattr(SoftenedActivations, "obstacle", lambda *_: "it needs another backend")
    report = gbn.evaluate(*wrapped, LINF, "quick")
    assert {(each["name"], each["lacking"]) for each in report.untried} == {
        (name, "gradient") for name in ("softened", "softened-wide", "softened-noise")
    }
    assert not report.is_complete and mentions(report.warnings, "it needs another backend")
    assert not mentions([row.name for row in report.attacks], "softened")


def test_examples_stay_wrong_and_in_the_ball_at_another_batch_size(net, baseline):
    model, images, labels = net
    found, broken = baseline.adversarial["linf"], ~baseline.survives["linf"]
    assert (lengths("linf", found, images) <= 0.05).all()
    assert ((model.predict(found, batch_size=5, verbose=0).argmax(1) != labels) == broken).all()


def test_every_form_of_label_and_image_gives_the_same_report(wrapped):
    model, images, _ = wrapped
    as_bytes = (images * 255).round().astype("uint8")
    labels = classes(model, as_bytes / np.float32(255))
    forms = [labels[:, None], np.eye(3)[labels], labels.astype("uint8"), list(labels)]
    expected = gbn.evaluate(model, as_bytes / np.float32(255), labels, LINF, "pgd").to_dict()
    for form in forms:
        assert gbn.evaluate(model, as_bytes, form, LINF, "pgd").to_dict() == expected


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda z: ops.softmax(500 * z), "softmax"),
        (lambda z: 1000 * z, None),
        (lambda z: z + 100, None),
    ],
)
def test_the_output_form_does_not_move_the_result(net, baseline, function, note):
    report = gbn.evaluate(after(function, net[0]), *net[1:], LINF, "pgd")
    assert abs(report.union - baseline.union) <= 1 / 48 + 1e-9
    assert mentions(report.notes, "ends in a softmax") == bool(note)


def test_one_sigmoid_output_is_evaluated_by_its_logit(net):
    two = after(lambda z: z[:, :2], net[0])
    one = after(lambda z: ops.sigmoid(200 * (z[:, 1:2] - z[:, :1])), net[0])
    expected, report = (
        gbn.evaluate(m, net[1], classes(two, net[1]), LINF, "pgd") for m in (two, one)
    )
    assert report.union == expected.union < 1
    assert mentions(report.notes, "sigmoid")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x * 255, y), "from 0 to 255"),
        (lambda x, y: (x - 0.5, y), "standardisation"),
        (lambda x, y: (x * np.nan, y), "NaN"),
        (lambda x, y: (np.zeros((48, 1, 5, 6)), y), "channels first"),
        (lambda x, y: (x[:, :3], y), r"\(5, 4, 1\)"),
        (lambda x, y: (x, y + 1), "0 to 2; got 3"),
        (lambda x, y: (x, y[1:]), "48 images but 47 labels"),
        (lambda x, y: (x[:0], y[:0]), "at least one"),
    ],
)
def test_bad_input_is_refused(net, change, message):
    with pytest.raises(gbn.InputError, match=message):
        gbn.evaluate(net[0], *change(*net[1:]), LINF)


def test_a_model_near_chance_gets_a_warning_about_scale(wrapped):
    model, images, labels = wrapped
    report = gbn.evaluate(model, images, (labels + 1) % 3, LINF, "pgd")
    assert report.union == 0 and mentions(report.warnings, "input scale may be wrong")


def test_a_random_model_is_detected(net, baseline, monkeypatch):
    images = keras.Input(SHAPE)
    noisy = keras.Model(images, net[0](layers.GaussianNoise(0.1)(images, training=True)))

    def always_noisy(x):
        return noisy(x, training=True)

    assert mentions(gbn.evaluate(always_noisy, *net[1:], LINF, "none").warnings, "random")
    assert baseline.warnings == []
    stage = Stage("fgsm", (gbn.attacks.FGSM("linf", LINF.linf),))
    monkeypatch.setitem(suites.SUITES, "fgsm", Suite(1, lambda *_: [stage]))
    notes = gbn.evaluate(always_noisy, *net[1:], LINF, "fgsm").notes
    assert mentions(notes, "single passes")


def test_rounded_inputs_are_warned_of_and_answered(net):
    model = keras.Sequential(
        [keras.Input(SHAPE), layers.Lambda(lambda x: ops.round(x * 50) / 50), net[0]]
    )
    report = gbn.evaluate(model, net[1], classes(model, net[1]), LINF, "quick")
    assert mentions(report.notes, "straight-through attacks were added")
    assert mentions(report.warnings, "the gradient is zero on 48")


def test_an_unbounded_attack_that_fails_is_reported():
    model = linear_classifier(np.zeros((20, 2)), np.array([1, 0]), SHAPE)
    report = gbn.evaluate(model, batch()[0], np.zeros(12, int), LINF, "pgd")
    assert mentions(report.warnings, "unbounded attack leaves survivors: 12 of 12")


def test_a_black_box_attack_that_beats_gradients_is_reported(net):
    model = keras.Sequential(
        [keras.Input(SHAPE), layers.Lambda(lambda x: ops.round(x * 50) / 50), net[0]]
    )
    report = gbn.evaluate(model, net[1], classes(model, net[1]), LINF, "autoattack")
    assert mentions(report.warnings, "Black-box beats white-box")


def test_one_step_that_beats_many_is_reported(monkeypatch):
    scripted(
        monkeypatch, {"linf": {"many": push(lambda n: n < 2), "one-step": push(lambda n: n < 6)}}
    )
    report = gbn.evaluate(*threshold_problem(), gbn.ThreatModel(linf=0.1), "scripted")
    assert mentions(report.warnings, "One step beats many: a single gradient step broke 4 images")


def test_hard_gates_are_broken_by_gate_aware_attacks_and_nothing_is_changed():
    model, images, labels = switch_model("hard")
    weights, outputs = flat_weights(model), model.predict(images, verbose=0)
    report = gbn.evaluate(model, images, labels, gbn.ThreatModel(linf=0.1), "quick")
    assert report.union == 0 and mentions(report.warnings, "Gate-aware attacks beat generic ones")
    assert report.routing["clean"] == [[1, 0]] and report.routing["linf"][0][1] > 0.5
    assert (flat_weights(model) == weights).all()
    assert (model.predict(images, verbose=0) == outputs).all()


def test_examples_without_a_start_are_counted_and_the_rest_go_on(monkeypatch):
    boundary = attacks.Boundary("l2", 0.1, steps=300)
    monkeypatch.setitem(
        suites.SUITES, "walk", Suite(1, lambda *_: [Stage("boundary", (boundary,))])
    )
    constant = linear_classifier(np.zeros((2, 2)), np.array([1, 0]), (1, 2, 1))
    report = gbn.evaluate(constant, *threshold_problem()[1:], gbn.ThreatModel(l2=0.1), "walk")
    assert report.union == 1 and mentions(report.notes, "no starting point for 10 images")
    assert gbn.evaluate(*threshold_problem(), gbn.ThreatModel(l2=0.1), "walk").union == 0


def test_the_report_says_when_fmn_has_no_other_class_to_start_from(monkeypatch):
    model, (images, labels), distance = linear_problem("l2", 8)
    stage = Stage("fmn", (attacks.FMN("l2", distance / 2, steps=5),))
    monkeypatch.setitem(suites.SUITES, "fmn", Suite(1, lambda *_: [stage]))
    mixed, one_class = (
        gbn.evaluate(model, images[rows], labels[rows], gbn.ThreatModel(l2=distance / 2), "fmn")
        for rows in (slice(None), labels == 0)
    )
    assert mixed.notes == [] and mentions(one_class.notes, "no starting point for 4 images")


def test_a_mixed_precision_model_is_evaluated_in_float32(net, baseline):
    keras.config.set_dtype_policy("mixed_bfloat16")
    mixed = dense_net()
    assert gbn.evaluate(mixed, *net[1:], LINF, "pgd").to_dict() == baseline.to_dict()
    assert mixed.layers[1].compute_dtype == "bfloat16"


def test_a_black_box_is_evaluated_on_its_source_models_examples(net):
    model, images, labels = net
    box = gbn.BlackBox(lambda batch: np.array(model(batch)))
    alone = gbn.evaluate(box, images, labels, LINF, "quick")
    assert [row.name for row in alone.attacks] == ["square"]
    assert mentions(alone.warnings, "Only black-box attacks ran")
    paired = gbn.evaluate(box, images, labels, LINF, "quick", twin=model)
    assert paired.attacks[0].added > 0 and paired.union <= alone.union
    with pytest.raises(gbn.InputError, match="`twin` is another model"):
        gbn.evaluate(box, images, labels, LINF, "quick", twin=after(ops.negative, model))
    with pytest.raises(gbn.InputError, match="without gradients"):
        gbn.evaluate(box, images, labels, LINF, "pgd")


def test_a_source_model_must_agree_in_its_logits_not_just_its_labels(net):
    box = gbn.BlackBox(lambda batch: np.array(net[0](batch)))
    with pytest.raises(gbn.InputError, match="`twin` is another model"):
        gbn.evaluate(box, *net[1:], LINF, "none", twin=after(lambda z: 2 * z, net[0]))
    report = gbn.evaluate(box, *net[1:], LINF, "none", twin=after(lambda z: 1.02 * z, net[0]))
    assert mentions(report.warnings, "differ from the model's by 2.0%")


def test_saturated_sigmoids_are_evaluated_by_their_logits(net, baseline):
    report = gbn.evaluate(after(lambda z: ops.sigmoid(z + 50), net[0]), *net[1:], LINF, "pgd")
    assert (report.clean, report.union) == (1, baseline.union)


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        (lambda z: ops.sigmoid(z) / 2 + ops.sigmoid(z) / 2, "probabilities"),
        (lambda z: z / 50 + 0.5, "logits"),
    ],
)
def test_one_output_is_told_from_its_values_where_the_graph_is_silent(last, kind):
    model = after(last, linear_classifier(np.ones((20, 1)), np.array([-10]), SHAPE))
    assert classifier_of(model, batch()[0]).output_type.returns == kind


def test_a_changed_attribute_is_not_attacked_through_a_stale_trace(net, baseline):
    model = keras.Sequential([keras.Input(SHAPE), layers.Rescaling(-1.0, 1.0), net[0]])
    gbn.evaluate(model, *net[1:], LINF, "pgd")
    model.layers[0].scale, model.layers[0].offset = 1.0, 0.0
    assert gbn.evaluate(model, *net[1:], LINF, "pgd").union == baseline.union


def test_gates_are_found_behind_a_function_and_beside_smaller_layers():
    switch, images, labels = switch_model("hard")
    extra = keras.Sequential([keras.Input((2,)), *map(gbn.GatedBatchNormalization, (1, 3))])
    report = gbn.evaluate(
        lambda x: extra(switch(x)), images, labels, gbn.ThreatModel(linf=0.1), "quick"
    )
    assert report.union == 0 and np.shape(report.routing["clean"]) == (2, 3)


def test_a_model_that_always_trains_is_reported_and_left_as_it_was(net):
    class AlwaysTraining(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = layers.BatchNormalization()

        def call(self, images):
            return self.norm(net[0](images), training=True)

    model = AlwaysTraining()
    model(net[1])
    before = model.norm.moving_mean.numpy()
    assert mentions(gbn.evaluate(model, *net[1:], LINF, "pgd").warnings, "others in its batch")
    assert (model.norm.moving_mean.numpy() == before).all()


def test_randomness_that_a_trace_would_freeze_is_detected(net):
    def noisy(images):
        return net[0](images) + np.random.normal(size=3).astype("float32")

    assert mentions(gbn.evaluate(noisy, *net[1:], LINF, "none").warnings, "random")
