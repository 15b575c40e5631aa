"""The benchmark that compares the methods treats them alike."""

import json
import sys

import numpy as np
import pytest

import gbn_keras as gbn
from benchmarks import comparison, plain_twin
from benchmarks.comparison_table import comparison_table
from benchmarks.measurements import Results
from benchmarks.models import PAPER_THREAT
from tests.helpers import batch
from training.recipes import Recipe
from training.runs.assembly import make_method


@pytest.fixture(autouse=True)
def with_the_twin(monkeypatch):
    monkeypatch.setitem(gbn.methods.METHODS, plain_twin.NAME, plain_twin.PlainTwin)


def test_every_method_has_as_many_different_trials_and_can_have_the_strong_attack():
    entered = {keys["method"] for keys in comparison.ENTRANTS.values()}
    assert entered == gbn.methods.METHODS.keys() - {"abs"}
    strong = gbn.methods.HardenedGBN().training_attack("l1")
    for name in comparison.ENTRANTS:
        recipes = [Recipe.model_validate(keys) for keys in comparison.trials_of(name)]
        assert len({each.model_dump_json() for each in recipes}) == 6
        attacks = [make_method(each).training_attack("l1") for each in recipes]
        assert (strong in attacks) != (name in comparison.OWN_ATTACKS), name


def test_the_table_averages_seeds_and_pairs_images():
    def run(l1, linf):
        return {"clean": 1, "survives": {"l1": l1, "linf": linf}}

    table = comparison_table(
        {
            "test/4/fast/0": run("11111111", "11111111"),
            "test/5/fast/0": run("11111111", "11111100"),
            "test/5/gbn-fast/0": run("11000000", "10111111"),
            "test/5/gbn-fast/1": run("00000000", "11111111"),
        }
    )
    rows = [line.replace("|", "").split() for line in table.splitlines()[-2:]]
    # Behind on six images and ahead on none: p = 2 / 2**6.
    assert rows == [
        ["`fast`", "1", "100.0", "100.0", "75.0", "75.0"],
        ["`gbn-fast`", "2", "100.0", "12.5", "93.8", "6.2", "0.031", "0.031"],
    ]


@pytest.mark.slow
def test_kept_weights_are_judged_again_without_training(tmp_path, monkeypatch, capsys):
    images, labels = batch(80, (16, 16, 1), 2)
    np.savez(tmp_path / "d.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    monkeypatch.setattr(comparison, "VALIDATION_IMAGES", 4)
    monkeypatch.setattr(comparison, "RATES", [0.01])
    monkeypatch.setitem(comparison.OWN_ATTACKS, "vanilla", [{}])
    monkeypatch.setattr(
        comparison, "PAPER_THREAT", gbn.ThreatModel(linf=PAPER_THREAT.radii["linf"])
    )
    results = tmp_path / "kept" / "results.json"
    flags = ["--data", tmp_path / "d.npz", "--passes", 600, "--examples", 4, "--only", "vanilla"]

    def printed(out):
        words = ["comparison", *flags, "--results", results, "--out", tmp_path / out]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        comparison.main()
        return capsys.readouterr().out.splitlines()[-1]

    first = printed("first")
    config = (tmp_path / "first" / "vanilla-0" / "config.toml").read_text()
    assert "epochs = 3\n" in config and "train_examples = 66\n" in config
    kept = json.loads(results.read_text())
    results.write_text(json.dumps({k: v for k, v in kept.items() if not k.startswith("test/")}))
    assert printed("second") == first and "`vanilla`" in first
    assert not any((tmp_path / "second").iterdir())


def test_two_benchmarks_that_share_a_file_keep_each_others_results(tmp_path):
    path = tmp_path / "new" / "results.json"
    first, second = Results(path), Results(path)
    first.get("a", lambda: 1)
    second.get("b", lambda: 2)
    first.get("c", lambda: 3)
    assert json.loads(path.read_text()) == {"a": 1, "b": 2, "c": 3}
