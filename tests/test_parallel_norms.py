"""An evaluation attacks the norms side by side where cores are spare."""

import threading

import numpy as np
import pytest

import gbn_keras as gbn
from gbn_keras import backend
from gbn_keras.evaluation import runner
from gbn_keras.evaluation.jobs import Job
from tests.helpers import THREAT, batch, classes, dense_net, gated_net, switch_model


def test_norms_side_by_side_give_the_report_of_norms_in_turn(monkeypatch):
    classifier, (images, _) = gated_net(), batch(24)
    task = (
        classifier,
        images,
        classes(classifier, images),
        gbn.ThreatModel(l2=0.4, linf=0.1),
        "pgd",
    )
    threads, run = set(), Job.run

    def report(has_spare_cores):
        monkeypatch.setattr(backend, "has_spare_cores", lambda: has_spare_cores)
        return gbn.evaluate(*task)

    def watched(job, *arguments):
        threads.add(threading.get_ident())
        return run(job, *arguments)

    monkeypatch.setattr(Job, "run", watched)
    together, in_turn = report(True), report(False)
    assert len(threads) == 3
    assert 0 < in_turn.union < 1 and together.to_dict() == in_turn.to_dict()
    for norm in in_turn.radii:
        np.testing.assert_array_equal(together.adversarial[norm], in_turn.adversarial[norm])
    threads.clear()
    monkeypatch.setattr(runner, "MOST_VALUES_SIDE_BY_SIDE", images[0].size - 1)
    assert report(True).union == in_turn.union and threads == {threading.get_ident()}


def test_norms_side_by_side_keep_the_callers_routing(monkeypatch):
    monkeypatch.setattr(backend, "has_spare_cores", lambda: True)
    model, images, labels = switch_model("hard")
    model.layers[1].gate.set_weights([np.zeros((2, 2)), np.array([1, 0])])
    model.layers[1].beta.assign([[0, 0], [0, -0.45]])
    with gbn.routing(1):
        report = gbn.evaluate(model, images, labels, gbn.ThreatModel(l2=0.1, linf=0.1), "pgd")
    assert (report.clean, report.by_norm) == (1, {"l2": 0, "linf": 0})


def test_a_failure_in_one_norm_stops_the_others_and_is_raised(monkeypatch):
    monkeypatch.setattr(backend, "has_spare_cores", lambda: True)
    classifier, (images, _) = dense_net(), batch()
    started, run = [], Job.run

    def failing_in_l2(job, *arguments):
        started.append(job.attack)
        if job.attack.norm == "l2":
            raise OSError("full")
        return run(job, *arguments)

    monkeypatch.setattr(Job, "run", failing_in_l2)
    with pytest.raises(OSError, match="full"):
        gbn.evaluate(classifier, images, classes(classifier, images), THREAT)
    assert not any(isinstance(attack, gbn.attacks.Square) for attack in started)
