"""A few images of what `make strength` measures in full."""

import importlib.util

import pytest

import gbn_keras as gbn
from benchmarks import models, strength
from tests.helpers import REFERENCE, needs_reference


@needs_reference
def test_the_reference_gbn_falls_in_linf_and_gets_a_masking_warning():
    classifier, data = (
        models.reference_model(REFERENCE, "gated_lenet"),
        models.test_images("mnist-sample", 16),
    )
    threat = gbn.ThreatModel(linf=0.3)
    assert gbn.evaluate(classifier, *data, threat, "pgd").union > 0.25
    report = gbn.evaluate(classifier, *data, threat)
    assert report.union == 0 and any("gradient masking" in warning for warning in report.warnings)


@needs_reference
def test_a_certified_model_stands_at_its_radius_without_warnings():
    classifier, data = (
        models.reference_model(REFERENCE, "mnist_convex"),
        models.test_images("mnist-sample", 4),
    )
    report = gbn.evaluate(classifier, *data, gbn.ThreatModel(linf=0.1))
    assert (report.union, report.warnings) == (1, [])


@pytest.mark.skipif(
    not importlib.util.find_spec("pyautoattack"), reason="`make strength` installs it"
)
def test_standard_is_as_strong_as_autoattack_on_a_trained_model():
    classifier = models.briefly_trained(
        models.small_cnn((28, 28, 1)), gbn.ThreatModel(linf=0.1), "vanilla", 2000
    )
    data = models.test_images("mnist-sample", 12)
    ours = strength.standard_result(classifier, data, "linf", 0.1)["standing"]
    assert 0 < ours <= strength.peer_count(classifier, data, "linf", 0.1) < 12
