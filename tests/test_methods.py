"""Each method's defining property, against a computation of its own."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy import special

import gbn_keras as gbn
from gbn_keras import methods
from gbn_keras.fitting.steps import make_step
from gbn_keras.methods.pat import lpips_embedding
from tests.helpers import (
    SHAPE,
    THREAT,
    batch,
    classes,
    compiled,
    dense_net,
    flat_weights,
    gated_net,
    lengths,
)
from tests.linear import largest_gain, linear_classifier
from tests.passes import passes_per_image

ONE_STEP = {"steps": 1, "random_start": False}


def made_by(method, classifier, data, threat=THREAT, number=0):
    step = make_step(compiled(classifier, method, threat), data, number)
    return {
        name: (np.array(each.images), each.domain) for name, each in method.examples(step).items()
    }


def cross_entropy(logits, labels):
    return -special.log_softmax(np.array(logits, "float64"), axis=1)[np.arange(len(labels)), labels]


def divergence(logits, other):
    return special.rel_entr(
        *(special.softmax(np.array(z, "float64"), axis=1) for z in (logits, other))
    ).sum(1)


def input_gradient(function, images):
    images = tf.constant(images)
    with tf.GradientTape() as tape:
        tape.watch(images)
        losses = function(images)
    return tape.gradient(losses, images).numpy()


def first_loss(method, classifier, data, threat=THREAT):
    return compiled(classifier, method, threat, rate=0.0).train_on_batch(*data, return_dict=True)[
        "loss"
    ]


@pytest.mark.parametrize(
    ("method", "domains"), [(methods.GBN, [0, 1, 2, 3]), (methods.MBN, [0, 1, 1, 1])]
)
def test_gated_methods_attack_each_norm_through_its_branch(method, domains):
    classifier, (images, labels) = gated_net(max(domains) + 1), batch()
    norm = classifier.layers[2]
    norm.gamma.assign(np.random.default_rng(0).normal(size=norm.gamma.shape))
    made = made_by(method(**ONE_STEP, early_stop=False), classifier, (images, labels))
    assert [domain for _, domain in made.values()] == domains
    assert (made["clean"][0] == images).all()

    def branch_loss(x):
        hidden = (
            norm.gamma[domains[-1]]
            * classifier.layers[1](ops.reshape(x, (12, -1)))
            / (1 + 1e-5) ** 0.5
        )
        return ops.sparse_categorical_crossentropy(
            labels, classifier.layers[-1](ops.tanh(hidden)), True
        )

    expected = (images + 0.1 * np.sign(input_gradient(branch_loss, images))).clip(0, 1)
    np.testing.assert_allclose(made["linf"][0], expected, atol=1e-6)


def test_hardened_gbn_attacks_through_the_gates_and_trains_on_their_mixture():
    classifier, (images, labels) = gated_net(2, gate=layers.Dense(2)), batch()
    norm, random = classifier.layers[2], np.random.default_rng(0)
    for weight in (norm.gamma, norm.beta):
        weight.assign(random.normal(size=weight.shape))
    method, threat = methods.HardenedGBN(clean_weight=0.3, **ONE_STEP), gbn.ThreatModel(linf=0.1)
    made = made_by(method, classifier, (images, labels), threat)
    assert [domain for _, domain in made.values()] == [0, 1]
    gradient = input_gradient(
        lambda x: ops.sparse_categorical_crossentropy(labels, classifier(x), True), images
    )
    attacked = (images + 0.1 * np.sign(gradient)).clip(0, 1)
    np.testing.assert_allclose(made["linf"][0], attacked, atol=1e-6)

    versions = [np.array(classifier.layers[1](x.reshape(12, -1))) for x in (images, attacked)]
    class_losses, gate_losses = [], []
    for domain, features in enumerate(versions):
        gate = np.array(norm.gate(features))
        branches = [
            gamma * (features - own.mean(0)) / np.sqrt(own.var(0) + 1e-5) + beta
            for own, gamma, beta in zip(
                versions, norm.gamma.numpy(), norm.beta.numpy(), strict=True
            )
        ]
        mixed = np.einsum("nk,knc->nc", special.softmax(gate, axis=1), branches)
        class_losses.append(cross_entropy(classifier.layers[-1](np.tanh(mixed)), labels))
        gate_losses.append(cross_entropy(gate, np.full(12, domain)))
    expected = np.mean(np.max(class_losses, axis=0) + 0.3 * class_losses[0]) + np.mean(gate_losses)
    found = first_loss(method, classifier, (images, labels), threat)
    assert found == pytest.approx(expected, rel=1e-4)


def test_hardened_gbn_starts_half_of_its_linf_attacks_at_the_image():
    images, labels = np.full((400, *SHAPE), 0.5, "float32"), np.zeros(400, "int32")
    standing_still = {"attack": "pgd", "steps": 1, "step_sizes": {"linf": 1e-9}}

    def starts(**options):
        method, threat = methods.HardenedGBN(**standing_still, **options), gbn.ThreatModel(linf=0.1)
        made = made_by(method, gated_net(2), (images, labels), threat)
        return lengths("linf", made["linf"][0], images) / 0.1

    quiet = starts()
    assert [(quiet <= share).mean() for share in (1e-4, 0.5, 1.001)] == pytest.approx(
        [0.5, 0.75, 1], abs=0.07
    )
    assert starts(quiet=False).min() > 0.5


def test_hardened_gbn_sends_a_share_through_random_branches():
    method, own = methods.HardenedGBN(misrouting=0.4), np.eye(4)[np.zeros(2000, int)]
    gated = np.full((2000, 4), 0.25, "float32")
    step = make_step(compiled(gated_net(), method), batch(), 3)
    mixture = np.array(method.mixture(step, own, gated))
    assert (mixture == 1).mean(0) == pytest.approx([0.1] * 4, abs=0.03)
    assert (mixture == gated).all(1).mean() == pytest.approx(0.6, abs=0.04)
    assert (mixture == np.array(method.mixture(step, own, gated))).all()
    with pytest.raises(gbn.InputError, match="misrouting"):
        methods.HardenedGBN(misrouting=1.5)


def test_a_rival_can_have_the_attacks_of_hardened_gbn():
    for norm in THREAT.norms:
        own = methods.HardenedGBN().training_attack(norm)
        assert methods.AVG(attack="hardened").training_attack(norm) == own
        assert methods.AVG().training_attack(norm) != own


@pytest.mark.parametrize(
    ("method", "gradients", "forwards"),
    [(methods.MAX(steps=2), 3 * 2 + 2, 3), (methods.MSD(steps=2), 2 + 1, 2 * 3)],
)
def test_a_budget_counts_every_pass_of_a_step(method, gradients, forwards):
    assert passes_per_image(method, THREAT) == 3 * gradients + forwards


@pytest.mark.parametrize(("method", "lines"), [(methods.GBN, 1), (methods.HardenedGBN, 0)])
def test_only_the_papers_gbn_points_to_the_findings(method, lines, capsys):
    model = compiled(gated_net(2), method(steps=1), gbn.ThreatModel(linf=0.1))
    model.fit(*batch(), verbose=2)
    assert capsys.readouterr().out.count("gbn-hardened does better") == lines


def test_gbn_by_default_leaves_misclassified_examples_where_they_start():
    classifier, (images, labels) = gated_net(), batch()
    is_wrong = classes(classifier, images) != labels
    moved = lengths(
        "linf", made_by(methods.GBN(steps=3), classifier, (images, labels))["linf"][0], images
    )
    assert is_wrong.any() and ((moved == 0) == is_wrong).all()


@pytest.mark.parametrize(
    ("method", "threat"), [(methods.AVG, THREAT), (methods.PGD, gbn.ThreatModel(l2=0.4))]
)
def test_avg_and_pgd_weigh_the_clean_batch_and_each_norm_alike(method, threat):
    classifier, data, method = dense_net(), batch(), method(steps=3)
    made = made_by(method, classifier, data, threat)
    assert list(made) == ["clean", *threat.norms]
    for norm, radius in threat.radii.items():
        assert lengths(norm, made[norm][0], data[0]).max() == pytest.approx(radius, rel=1e-4)
    expected = np.mean([cross_entropy(classifier(images), data[1]) for images, _ in made.values()])
    assert first_loss(method, classifier, data, threat) == pytest.approx(expected, rel=1e-4)


def test_mn_trains_its_gates_by_the_classification_loss_alone():
    classifier, data = dense_net(gbn.ModeNormalization()), batch()
    made = made_by(methods.MN(**ONE_STEP), classifier, data)
    together = np.concatenate([images for images, _ in made.values()])
    same = dense_net(gbn.ModeNormalization())
    expected = cross_entropy(same(together, training=True), np.tile(data[1], 4)).mean()
    assert first_loss(methods.MN(**ONE_STEP), classifier, data) == pytest.approx(expected, rel=1e-4)
    before = flat_weights(classifier.layers[2].gate)
    compiled(classifier, methods.MN(**ONE_STEP)).train_on_batch(*data)
    assert (flat_weights(classifier.layers[2].gate) != before).all()


def highest(candidates, classifier, labels):
    winners = np.argmax([cross_entropy(classifier(each), labels) for each in candidates], axis=0)
    assert len(set(winners)) > 1
    return np.array(candidates)[winners, np.arange(len(labels))]


def test_max_picks_each_examples_highest_loss():
    classifier, data = dense_net(), batch(24)
    threat = gbn.ThreatModel(l1=1.0, l2=0.35, linf=0.11)
    each_norm = made_by(methods.AVG(steps=3), classifier, data, threat)
    expected = highest([each_norm[norm][0] for norm in threat.norms], classifier, data[1])
    np.testing.assert_allclose(
        made_by(methods.MAX(steps=3), classifier, data, threat)["worst"][0], expected
    )


def test_an_msd_step_is_the_best_of_its_three_candidates():
    kernel = np.random.default_rng(0).normal(size=(4, 3))
    classifier = linear_classifier(kernel, np.zeros(3), (2, 2, 1))
    images, labels = batch(64, (2, 2, 1))
    images = 0.3 + 0.4 * images
    gradient = input_gradient(
        lambda x: ops.sparse_categorical_crossentropy(labels, classifier(x), True), images
    )
    sizes = {"l1": 0.19, "l2": 0.11, "linf": 0.06}
    candidates = [
        images + sizes["l1"] * np.sign(gradient) / 4,  # four pixels are fewer than any k
        images
        + sizes["l2"] * gradient / lengths("l2", gradient, 0 * gradient).reshape(-1, 1, 1, 1),
        images + sizes["linf"] * np.sign(gradient),
    ]
    made = made_by(methods.MSD(steps=1, step_sizes=sizes), classifier, (images, labels))
    np.testing.assert_allclose(made["msd"][0], highest(candidates, classifier, labels), atol=1e-5)
    sizes["l1"] = 0.5
    made = made_by(methods.MSD(steps=1, step_sizes=sizes), classifier, (images, labels))
    np.testing.assert_allclose(made["msd"][0], images + np.sign(gradient) / 8, atol=1e-5)


def test_the_trades_loss_is_its_formula_and_its_attack_ignores_labels():
    classifier, (images, labels), threat = dense_net(), batch(), gbn.ThreatModel(linf=0.1)
    attacked = made_by(methods.TRADES(), classifier, (images, labels), threat)["linf"][0]
    assert (
        attacked == made_by(methods.TRADES(), classifier, (images, labels * 0), threat)["linf"][0]
    ).all()
    clean = classifier(images)
    drift = divergence(clean, classifier(attacked))
    noise = (images + 0.1 * np.random.default_rng(0).choice([-1, 1], images.shape)).clip(0, 1)
    assert drift.mean() > 3 * divergence(clean, classifier(noise)).mean()
    expected = (cross_entropy(clean, labels) + 3 * drift).mean()
    assert first_loss(methods.TRADES(), classifier, (images, labels), threat) == pytest.approx(
        expected, rel=1e-4
    )


def test_eat_draws_each_norm_in_proportion_to_its_error():
    model, (images, labels) = compiled(dense_net(), methods.EAT(steps=2)), batch()
    examples = tf.function(
        lambda number: model.method.examples(make_step(model, (images, labels), number))
    )
    drawn_l1 = 0
    for number in range(300):
        model.memory.errors.assign([200, 600])
        model.memory.seen.assign([1000, 1000])
        found = examples(tf.constant(number))["extreme"].images.numpy()
        is_l1 = lengths("linf", found, images).max() > 0.1001
        drawn_l1 += is_l1
        wrong = (classes(model.classifier, found) != labels).sum() if number < 9 else None
        if wrong is not None:
            assert (
                model.memory.errors.numpy() == [200 + is_l1 * wrong, 600 + (not is_l1) * wrong]
            ).all()
    assert drawn_l1 / 300 == pytest.approx(0.25, abs=0.07)
    model.fit(images, labels, epochs=2, verbose=0)
    assert model.memory.seen.numpy().sum() == len(images)


def test_training_apgd_nears_the_linear_optimum():
    weights = np.random.default_rng(0).normal(size=20)
    classifier = linear_classifier(np.stack([0 * weights, weights], 1), np.zeros(2), SHAPE)
    images, labels = batch()[0], np.zeros(12, "int32")
    made = made_by(methods.AVG(attack="apgd"), classifier, (images, labels))
    for norm, radius in THREAT.radii.items():
        gains = (made[norm][0] - images).reshape(12, -1) @ weights
        optima = np.array([largest_gain(weights, image.ravel(), norm, radius) for image in images])
        assert 0.85 < (gains / optima).mean() <= 1.0001


def test_the_ramp_loss_is_its_formula():
    classifier, (images, _), method = (
        dense_net(),
        batch(24),
        methods.RAMP(steps=3, projection=False),
    )
    labels = classes(classifier, images)
    made = made_by(method, classifier, (images, labels))
    assert list(made) == ["l1", "linf"]
    l1, linf = (classifier(attacked) for attacked, _ in made.values())
    survives = np.argmax(linf, 1) == labels
    assert 0 < survives.mean() < 1
    worse = np.maximum(cross_entropy(l1, labels), cross_entropy(linf, labels))
    expected = worse.mean() + 2 * divergence(linf, l1)[survives].mean()
    assert first_loss(method, classifier, (images, labels)) == pytest.approx(expected, rel=1e-4)


def test_ramp_blends_a_clean_epoch_into_the_adversarial_one(tmp_path):
    def after_an_epoch(method):
        model = compiled(dense_net(layers.BatchNormalization()), method, gbn.ThreatModel(linf=0.2))
        model.fit(*batch(24), batch_size=8, verbose=0)
        return model

    start = dense_net(layers.BatchNormalization()).get_weights()
    unblended, blended = (methods.RAMP(steps=2, projection=each) for each in (False, True))
    options = [unblended, methods.Vanilla(), blended]
    models = [after_an_epoch(method) for method in options]
    for before, *ends, found in zip(
        start, *(each.classifier.get_weights() for each in models), strict=True
    ):
        a, c = (end.astype("float64") - before for end in ends)
        cosine = (a * c).sum() / max(np.linalg.norm(a) * np.linalg.norm(c), 1e-30)
        np.testing.assert_allclose(found, before + a / 2 + max(0, cosine) * c / 2, atol=1e-5)
    models[2].save(tmp_path / "ramp.keras")
    for compile_too in (True, False):
        loaded = keras.saving.load_model(tmp_path / "ramp.keras", compile=compile_too)
        assert (flat_weights(loaded.classifier) == flat_weights(models[2].classifier)).all()


def lpips(maps, others):
    def unit(features):
        return features / np.sqrt((np.square(features)).sum(-1, keepdims=True) + 1e-10)

    pairs = zip(maps, others, strict=True)
    return np.sqrt(
        sum(np.square(unit(np.array(a)) - unit(np.array(b))).sum(-1).mean((1, 2)) for a, b in pairs)
    )


def test_the_embedding_distance_is_lpips():
    random = np.random.default_rng(0)
    maps, others = (
        [random.normal(size=(3, n, n, 5)).astype("float32") for n in (4, 2)] for _ in range(2)
    )
    distance = np.linalg.norm(lpips_embedding(maps) - lpips_embedding(others), axis=1)
    np.testing.assert_allclose(distance, lpips(maps, others), rtol=1e-5)


@pytest.mark.parametrize("is_self_bounded", [True, False])
@pytest.mark.slow
def test_pat_raises_the_loss_at_about_its_bound(is_self_bounded):
    features = layers.Conv2D(20, 2, activation="tanh")
    classifier = keras.Sequential([keras.Input(SHAPE), features, layers.Flatten(), layers.Dense(3)])
    own = keras.Sequential([keras.Input(SHAPE), layers.Conv2D(9, 3, activation="tanh")])
    perceive = features if is_self_bounded else own
    images = 0.2 + 0.6 * batch()[0]
    labels = classes(classifier, images)
    for bound in (0.1, 0.3):
        method = methods.PAT(bound=bound, steps=20, feature_model=None if is_self_bounded else own)
        found = made_by(method, classifier, (images, labels))["perceptual"][0]
        assert np.median(lpips([perceive(found)], [perceive(images)])) == pytest.approx(
            bound, rel=0.25
        )
        assert (
            cross_entropy(classifier(found), labels) > cross_entropy(classifier(images), labels)
        ).all()
    assert (
        made_by(method, classifier, (images, (labels + 1) % 3))["perceptual"][0] == images
    ).all()
    before = flat_weights(own)
    compiled(classifier, method).fit(images, labels, verbose=0)
    assert (flat_weights(own) == before).all()


@pytest.mark.parametrize("robustness", [0.25, 2])
@pytest.mark.parametrize(
    "method",
    [
        methods.Fast(noise=0, clean_share=0, warmup_share=0),
        methods.PGD(clean=False, steps=2, step_sizes={"linf": 0.025}, random_start=False),
    ],
)
def test_robustness_scales_the_radii_of_training_and_not_of_validation(method, robustness):
    """On a linear model, the worst loss within a linf radius has a closed form."""
    classifier = keras.Sequential([keras.Input((4, 4, 1)), layers.Flatten(), layers.Dense(2)])
    images, labels = np.full((4, 4, 4, 1), 0.5, "float32"), np.zeros(4, "int32")
    slope, radius = np.abs(classifier.weights[0].numpy() @ [-1, 1]).sum(), 0.05
    classifier.weights[1].assign([1.5 * radius * slope, 0] - classifier(images)[0].numpy())
    method = dataclasses.replace(method, robustness=robustness)
    model = compiled(classifier, method, gbn.ThreatModel(linf=radius), rate=0.0)
    loss = model.train_on_batch(images, labels, return_dict=True)["loss"]
    assert loss == pytest.approx(np.logaddexp(0, (robustness - 1.5) * radius * slope), rel=1e-4)
    scores = model.evaluate(images, labels, verbose=0, return_dict=True)
    both = np.logaddexp(0, np.array([-1.5, -0.5]) * radius * slope)
    assert (scores["loss"], scores["union_accuracy"]) == (pytest.approx(both.mean(), rel=1e-4), 1)


@pytest.mark.parametrize("robustness", [0, -1, np.nan, np.inf, "2", True])
def test_robustness_must_be_a_positive_number(robustness):
    with pytest.raises(gbn.InputError, match="`robustness` must be a number above 0"):
        methods.Fast(robustness=robustness)


def test_a_method_without_radii_refuses_robustness():
    with pytest.raises(gbn.InputError, match="Vanilla trains at no radius"):
        methods.Vanilla(robustness=2)
