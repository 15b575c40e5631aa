"""Every update rule with every kind of gradient, on linear models whose robustness is known."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import gbn_keras as gbn
from gbn_keras import attacks, gradients
from gbn_keras.attacks.base import Hints, OutOfTime
from gbn_keras.calling.wrapped import classifier_of
from tests.helpers import classes, lengths
from tests.linear import linear_classifier, linear_problem

RULES = {
    "pgd": functools.partial(attacks.PGD, steps=5, early_stop=True),
    "apgd": functools.partial(attacks.APGD, steps=10),
    "targeted-apgd": functools.partial(attacks.TargetedAPGD, steps=10),
    "shrinking-pgd": functools.partial(attacks.ShrinkingPGD, steps=5, start_radius=2.0),
    "fab": functools.partial(attacks.FAB, steps=20),
    "fmn": functools.partial(attacks.FMN, steps=40),
    "cw": functools.partial(attacks.CarliniWagner, steps=30, searches=7, step_size=0.1),
}
LINEAR, (IMAGES, LABELS), DISTANCE = linear_problem("l2", 4)
FLAT = IMAGES.reshape(len(IMAGES), -1)


def behind(*front):
    return keras.Sequential([keras.Input(IMAGES.shape[1:]), *front, LINEAR])


@functools.cache
def classifier_for(gradient):
    """The linear model, behind something that needs this gradient where it can be so."""
    if gradient in ("straight-through", "skip-preprocessing", "surrogate"):
        model = behind(layers.Lambda(lambda x: ops.round(1024 * x) / 1024))
    elif gradient == "softened-gates":
        model = behind(gbn.GatedBatchNormalization(2, gate="pooled"))
    else:
        model = behind(layers.Lambda(lambda x: ops.relu(x + 1) - 1))
    classifier = classifier_of(gbn.wrap(model, returns="logits"), IMAGES)
    surrogate = classifier_of(LINEAR, IMAGES) if gradient == "surrogate" else None
    return classifier.replace(surrogate=surrogate)


def broken(attack, classifier):
    found = attack.run(classifier, FLAT, LABELS).images
    assert found.min() >= 0 and found.max() <= 1
    assert (lengths(attack.norm, found, FLAT) <= attack.radius).all()
    return classes(LINEAR, found.reshape(IMAGES.shape)) != LABELS


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "gradient",
    [
        "exact",
        "softened-activations",
        "softened-gates",
        "straight-through",
        "skip-preprocessing",
        "surrogate",
    ],
)
def test_every_gradient_takes_every_rule_near_the_known_distance(rule, gradient):
    classifier = classifier_for(gradient)
    found = (
        RULES[rule]("l2", 1.2 * DISTANCE, gradient=gradient).run(classifier, FLAT, LABELS).images
    )
    assert (lengths("l2", found, FLAT) <= 1.2 * DISTANCE).all()
    assert (classifier.decisions(found) != LABELS).all()


@pytest.mark.parametrize("rule", ["apgd", "shrinking-pgd", "fab", "cw"])
def test_the_exact_gradient_of_a_quantising_model_breaks_nothing(rule):
    attack = RULES[rule]("l2", 1.2 * DISTANCE)
    assert not broken(attack, classifier_for("straight-through")).any()


@functools.cache
def random_classifier():
    keras.utils.set_random_seed(0)
    noise = layers.Lambda(lambda x: x + 0.05 * keras.random.normal(ops.shape(x), seed=None))
    return classifier_of(gbn.wrap(behind(noise), returns="logits"), IMAGES)


@pytest.mark.parametrize("rule", RULES)
def test_an_averaged_gradient_takes_every_rule_past_a_random_models_mean_boundary(rule):
    attack = RULES[rule]("l2", 1.5 * DISTANCE, gradient=gradients.Averaged(samples=6))
    assert broken(attack, random_classifier()).all()


def test_all_rules_losses_and_norms_share_one_trace_of_the_gradient():
    classifier = classifier_of(LINEAR, IMAGES)
    classifier.predict_logits(FLAT)
    before = len(classifier.traces)
    for rule in RULES.values():
        rule("l2", DISTANCE, steps=2).run(classifier, FLAT, LABELS)
    RULES["shrinking-pgd"]("linf", 0.1).run(classifier, FLAT[:3], LABELS[:3])
    assert len(classifier.traces) == before + 1


def test_a_long_run_in_compiled_chunks_takes_the_same_steps():
    class Stepwise(attacks.APGD):
        is_stepwise = True

    classifier = classifier_for("exact")
    compiled, stepwise = (
        kind("l2", 0.5 * DISTANCE, steps=60).run(classifier, FLAT, LABELS)
        for kind in (attacks.APGD, Stepwise)
    )
    np.testing.assert_allclose(compiled.images, stepwise.images, atol=1e-3)
    assert (compiled.passes == 3 * 60 + 1).all() and (stepwise.passes == 3 * 60 + 1).all()


def test_each_image_has_its_own_radius_and_a_broken_one_costs_no_more():
    classifier, radii = classifier_for("exact"), DISTANCE * np.array([0.999, 1.001, 0.5, 3])
    attack = attacks.ShrinkingPGD("l2", 0, steps=10)
    found = attack.run(classifier, FLAT, LABELS, hints=Hints(radii))
    assert (lengths("l2", found.images, FLAT) <= radii).all()
    assert (classifier.decisions(found.images) != LABELS).tolist() == [False, True, False, True]
    assert found.passes[0] == attack.cost(classifier) == 31 and found.passes[3] == 6


def test_an_attack_out_of_time_returns_what_it_has():
    def on_progress(share):
        if share > 0.1:
            raise OutOfTime

    attack = attacks.PGD("l2", DISTANCE, steps=20, random_start=False)
    found = attack.run(classifier_for("exact"), FLAT, LABELS, on_progress)
    assert not found.is_finished
    np.testing.assert_allclose(lengths("l2", found.images, FLAT), DISTANCE / 4, rtol=0.1)


def test_shrinking_pgd_alone_starts_from_the_batchs_images_of_other_classes():
    limit = float(np.abs(LINEAR(IMAGES)[:, 1]).min()) / 4
    flat = gbn.wrap(keras.Sequential([LINEAR, layers.Lambda(lambda z: ops.clip(z, -limit, limit))]))

    def broken_from(start):
        attack = attacks.ShrinkingPGD("l2", 2 * DISTANCE, start=start)
        return (classes(LINEAR, attack(flat, IMAGES, LABELS)) != LABELS).sum()

    assert (broken_from("image"), broken_from("other-class")) == (0, 4)


def test_each_rank_aims_at_its_own_class():
    # Each rival reads its own pixel.
    model = gbn.wrap(linear_classifier(np.eye(4, 3), np.array([9.0, 0.0, 5.0]), (2, 2, 1)))
    images = np.full((1, 2, 2, 1), 0.5, "float32")
    for rank, pixel in ((0, 2), (1, 1)):
        found = attacks.ShrinkingPGD("l2", 0.2, steps=1, ranks=(rank,))(model, images, [0])
        assert (found - images).argmax() == pixel


def test_a_call_takes_a_surrogate():
    black_box = gbn.BlackBox(lambda images: np.array(LINEAR(images)))
    attack = attacks.ShrinkingPGD("l2", 1.01 * DISTANCE, steps=1, gradient="surrogate")
    assert (classes(LINEAR, attack(black_box, IMAGES, LABELS, surrogate=LINEAR)) != LABELS).all()


def test_an_option_that_would_do_nothing_is_refused():
    with pytest.raises(gbn.InputError, match="needs the examples that an evaluation has found"):
        attacks.ShrinkingPGD("l2", 0.1, start="known")(LINEAR, IMAGES, LABELS)
    with pytest.raises(gbn.InputError, match="takes no `loss`"):
        attacks.GateFooling("l2", 0.1, loss=lambda logits, labels: logits[:, 0])
