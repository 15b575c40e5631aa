"""The benchmark that compares the methods treats them alike."""

import json
import sys

import keras
import numpy as np
import pytest

import gbn_keras as gbn
from benchmarks import abs_row, comparison, plain_twin
from benchmarks.comparison_table import comparison_table
from benchmarks.measurements import Results
from benchmarks.models import PAPER_THREAT
from benchmarks.tables import short_attacks
from tests.helpers import batch
from training.recipes import Recipe
from training.reporting.pairing import paired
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
    # Behind by 1 on five images and by 0.5 on one: z = 5.5 / sqrt(5.25) = 2.4.
    assert rows == [
        ["`fast`", "100.0", "100.0", "75.0", "75.0", "75.0"],
        ["`gbn-fast`", "100.0", "12.5", "93.8", "6.2", "12.5,", "0.0", "0.016", "0.016"],
    ]


@pytest.mark.parametrize("seeds", [(1, 1), (3, 1), (1, 3), (3, 3), (5, 2)])
def test_equal_methods_differ_by_chance_alone_and_a_better_one_is_seen(seeds):
    random = np.random.default_rng(0)

    def share_of_findings(*accuracies):
        pairs = [
            random.binomial(count, accuracy, (300, 500)) / count
            for count, accuracy in zip(seeds, accuracies, strict=True)
        ]
        return np.mean([paired(*pair).p_value < 0.05 for pair in zip(*pairs, strict=True)])

    assert share_of_findings(0.8, 0.8) < 0.09
    assert share_of_findings(0.8, 0.7) > 0.9


@pytest.mark.slow
def test_kept_weights_are_judged_again_without_training(tmp_path, monkeypatch, capsys):
    images, labels = batch(80, (16, 16, 1), 2)
    np.savez(tmp_path / "d.npz", x_train=images, y_train=labels, x_test=1 - images, y_test=labels)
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


def test_the_row_of_short_attacks_leaves_the_images_beyond_each_radius(tmp_path, monkeypatch):
    """The class is 1 above a mean of 0.4, which the balls move by 10 / 784, 2 / 28 and 0.3."""
    model = keras.Sequential(
        [keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    model.set_weights([np.tile([0, 1 / 784], (784, 1)), np.array([0.4, 0])])
    model.save(tmp_path / "model.keras")
    images = np.ones((5, 28, 28, 1), "float32")
    images *= np.float32([0.3, 0.405, 0.44, 0.6, 0.8]).reshape(5, 1, 1, 1)
    monkeypatch.setattr(abs_row, "test_images", lambda *_: (images, np.ones(5, int)))
    words = ["abs_row", tmp_path / "model.keras", "--results", tmp_path / "row.json"]
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    abs_row.main()
    found = json.loads((tmp_path / "row.json").read_text())
    assert [found[f"{norm}/apgd"] for norm in ("l1", "l2", "linf")] == [[2, 3, 4], [3, 4], [4]]
    row = short_attacks(found).splitlines()[-1].replace("|", "").split()
    assert row[:5] == ["80.0", "60.0", "40.0", "20.0", "20.0"]
