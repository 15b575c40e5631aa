"""A few images of what `make strength` measures in full."""

import numpy as np
import pytest

import gbn_keras as gbn
from tests import gradient_masking
from tests.helpers import REFERENCE, lengths, needs_reference
from tests.linear import linear_problem
from tests.reference_models import first_test_images, reference_model


@needs_reference
def test_the_reference_gbn_is_broken_in_linf_and_gets_a_masking_warning():
    classifier, data = (
        reference_model(REFERENCE, "gated_lenet"),
        first_test_images("mnist-sample", 16),
    )
    threat = gbn.ThreatModel(linf=0.3)
    assert gbn.evaluate(classifier, *data, threat, "pgd").union > 0.25
    report = gbn.evaluate(classifier, *data, threat)
    assert report.union == 0 and any("gradient masking" in warning for warning in report.warnings)


@needs_reference
def test_a_certified_model_is_robust_at_its_radius_without_warnings():
    classifier, data = (
        reference_model(REFERENCE, "mnist_convex"),
        first_test_images("mnist-sample", 4),
    )
    report = gbn.evaluate(classifier, *data, gbn.ThreatModel(linf=0.1))
    assert (report.union, report.warnings) == (1, [])


@pytest.fixture(scope="module")
def undefended():
    return gradient_masking.undefended()


@pytest.mark.slow
def test_standard_is_as_strong_as_autoattack_on_a_trained_model(undefended):
    pytest.importorskip("pyautoattack", reason="`make test` installs it")
    from tests.reference_autoattack import robust_to_autoattack, torch_port

    data = first_test_images("mnist-sample", 12)
    ours = gbn.evaluate(undefended, *data, gbn.ThreatModel(linf=0.12)).survives["linf"].sum()
    assert 0 < ours <= robust_to_autoattack(torch_port(undefended), *data, "linf", 0.12).sum() < 10


@pytest.mark.parametrize("name", gradient_masking.DEFENCES)
@pytest.mark.slow
def test_quick_is_as_strong_as_straight_through_pgd(undefended, name):
    defence, data = gradient_masking.DEFENCES[name], first_test_images("mnist-sample", 12)
    threat = gbn.ThreatModel(l2=2)
    [ours] = gradient_masking.left_by_suite("quick", undefended, defence, data, threat)
    [by_hand] = gradient_masking.left_by_straight_through_pgd(undefended, defence, data, threat)
    assert ours <= by_hand + 1 and by_hand < 11


def test_the_papers_suite_runs_every_attack_and_each_is_sound_and_effective(monkeypatch):
    """Beyond the exact distance each attack ends at once, so its real settings are affordable."""
    model, (images, labels), distance = linear_problem("linf", 4)
    threat = gbn.ThreatModel(l1=12, l2=4, linf=3 * distance)
    monkeypatch.setattr(gbn.attacks.BrendelBethge, "unavailable", staticmethod(lambda: "is slow"))
    report = gbn.evaluate(model, images, labels, threat, "paper")
    accuracies = {(row.norm, row.name): row.accuracy for row in report.attacks}
    assert len(accuracies) == 12 and {row.attacked for row in report.attacks} == {4}
    del accuracies["l2", "gaussian-noise"]
    assert set(accuracies.values()) == {0}
    for norm, found in report.adversarial.items():
        assert (lengths(norm, found, images) <= threat.radii[norm]).all()
        assert (np.argmax(model(found), 1) != labels).all()
