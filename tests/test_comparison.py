"""The benchmark that compares the methods treats them alike."""

import json
import sys

import numpy as np
import pytest

import gbn_keras as gbn
from benchmarks.manual.comparison_table import comparison_table
from benchmarks.measurements import Results
from benchmarks.methods import attack, train, validated
from gbn_keras.evaluation.executor import SerialExecutor
from tests.commands.tools import write_project
from tests.helpers import batch
from tests.linear import linear_problem
from training import run as train_command
from training.recipes import Recipe, read_recipe
from training.reporting.pairing import paired
from training.runs import pipeline
from training.runs.assembly import make_method
from training.runs.folder import recipe_for


@pytest.fixture(autouse=True)
def with_the_baseline(monkeypatch):
    monkeypatch.setitem(gbn.methods.METHODS, train.BASELINE, train.HardenedBN)


def test_every_method_has_as_many_different_trials_and_can_have_the_strong_attack():
    entered = {keys["method"] for keys in train.METHODS.values()}
    assert entered == gbn.methods.METHODS.keys() - {"abs", "certified"}
    strong = gbn.methods.HardenedGBN().training_attack("l1")
    for name in train.METHODS:
        recipes = [Recipe.model_validate(keys) for keys in train.trials_of(name)]
        assert len({each.model_dump_json() for each in recipes}) == 6
        attacks = [make_method(each).training_attack("l1") for each in recipes]
        assert (strong in attacks) != (name in train.OWN_ATTACKS), name


def test_the_table_averages_seeds_and_pairs_images():
    def run(l1, linf):
        return {"clean": 1, "survives": {"l1": l1, "linf": linf}}

    table = comparison_table(
        {
            "settings": {"suites": {"standard": 6}},
            "fast/0": run("11111111", "11111100"),
            "gbn-fast/0": run("11000000", "10111111"),
            "gbn-fast/1": run("00000000", "11111111"),
        }
    )
    rows = [line.replace("|", "").split() for line in table.splitlines()[-2:]]
    # Behind by 1 on five images and by 0.5 on one: z = 5.5 / sqrt(5.25) = 2.4.
    assert rows == [
        ["`fast`", "100.0", "100.0", "75.0", "75.0", "75.0"],
        ["`gbn-fast`", "100.0", "12.5", "93.8", "6.2", "12.5,", "0.0", "0.016"],
    ]


@pytest.mark.parametrize("seeds", [(1, 1), (3, 1), (1, 3), (3, 3), (5, 2)])
def test_equal_methods_differ_by_chance_alone_and_a_better_one_is_seen(seeds):
    random = np.random.default_rng(0)

    def share_significant(*accuracies):
        pairs = [
            random.binomial(count, accuracy, (300, 500)) / count
            for count, accuracy in zip(seeds, accuracies, strict=True)
        ]
        return np.mean([paired(*pair).p_value < 0.05 for pair in zip(*pairs, strict=True)])

    assert share_significant(0.8, 0.8) < 0.09
    assert share_significant(0.8, 0.7) > 0.9


def run(benchmark, monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, flags)])
    benchmark.main()


@pytest.mark.slow
def test_a_method_spends_its_budget_and_kept_weights_are_not_trained_again(tmp_path, monkeypatch):
    images, labels = batch(80, (16, 16, 1), 2)
    np.savez(tmp_path / "d.npz", x_train=images, y_train=labels, x_test=1 - images, y_test=labels)
    monkeypatch.setattr(train, "VALIDATION_IMAGES", 4)
    monkeypatch.setattr(train, "RATES", [0.01])
    monkeypatch.setitem(train.OWN_ATTACKS, "vanilla", [{}])
    monkeypatch.setattr(train, "PAPER_THREAT", gbn.ThreatModel(linf=0.3))
    flags = ["--data", tmp_path / "d.npz", "--passes", 600, "--only", "vanilla"]
    for out in ("first", "second"):
        run(train, monkeypatch, *flags, "--weights", tmp_path / "kept", "--out", tmp_path / out)
    config = (tmp_path / "first" / "vanilla-0" / "config.toml").read_text()
    assert "epochs = 3\n" in config and "train_examples = 66\n" in config
    assert (tmp_path / "kept" / "vanilla-0.keras").exists()
    assert not any((tmp_path / "second").iterdir())


@pytest.mark.slow
def test_kept_weights_are_attacked_once(tmp_path, monkeypatch, capsys):
    """Every image lies within the radius of the boundary."""
    model, data, distance = linear_problem("linf", 4)
    model.save(tmp_path / "a-method-0.keras")
    monkeypatch.setattr(attack, "first_test_images", lambda *_: data)
    monkeypatch.setattr(attack, "PAPER_THREAT", gbn.ThreatModel(linf=2 * distance))
    for _ in range(2):
        run(attack, monkeypatch, tmp_path, "--results", tmp_path / "results.json")
        row = capsys.readouterr().out.splitlines()[-1].replace("|", "").split()
        assert row == ["`a-method`", "100.0", "0.0", "0.0", "0.0"]
        (tmp_path / "a-method-0.keras").write_text("This can no longer be opened.")


def test_the_gated_and_the_plain_copy_differ_only_in_their_gates(tmp_path):
    plain, gated = (
        recipe_for(tmp_path, "pretrained-cifar10", {"method": method}).model_dump()
        for method in ("fast", "gbn-fast")
    )
    differing = {key for key in plain if plain[key] != gated[key]}
    assert differing == {"method", "gates", "gated_layers"}
    before = read_recipe("pretrained-cifar10-start").method_options
    assert plain["method_options"] == before | {"clean_share": 0.05}


@pytest.mark.slow
def test_a_run_is_judged_on_the_images_that_it_validated_on(tmp_path, monkeypatch):
    recipe, loop, seen = write_project(tmp_path, "epochs = 1"), pipeline.Loop, []

    def noting_loop(steps, recipe, train, validation, folder):
        seen.append(validation.images(slice(None)))
        return loop(steps, recipe, train, validation, folder)

    def attacked(file, images, labels, threat, record):
        seen.append(images)
        return {"clean": 1, "survives": {"linf": "1" * len(labels)}}

    monkeypatch.setattr(pipeline, "Loop", noting_loop)
    monkeypatch.setattr(validated, "attacked", attacked)
    for seed, method in enumerate(("vanilla", "fast")):
        flags = ["--method", method, "--seed", str(seed), "--suite", "none"]
        assert train_command.main([recipe, *flags, "--out", str(tmp_path / method)]) == 0
    with pytest.raises(SystemExit, match=r"was made with .*images"):
        runs = tmp_path / "vanilla", tmp_path / "fast"
        run(validated, monkeypatch, *runs, "--results", tmp_path / "results.json")
    first, _, judged = seen
    np.testing.assert_array_equal(judged, first)


@pytest.mark.slow
def test_a_runs_validation_keeps_its_attacks_for_the_next_try(tmp_path, monkeypatch):
    recipe, folder = write_project(tmp_path, "epochs = 1"), tmp_path / "run"
    assert train_command.main([recipe, "--suite", "none", "--out", str(folder)]) == 0
    run(validated, monkeypatch, folder, "--results", tmp_path / "first.json")
    monkeypatch.delattr(SerialExecutor, "run")  # No attack can run without it.
    run(validated, monkeypatch, folder, "--results", tmp_path / "second.json")
    assert (tmp_path / "second.json").read_text() == (tmp_path / "first.json").read_text()


def test_two_benchmarks_that_share_a_file_keep_each_others_results(tmp_path):
    path = tmp_path / "new" / "results.json"
    first, second = Results(path), Results(path)
    first.get("a", lambda: 1)
    second.get("b", lambda: 2)
    first.get("c", lambda: 3)
    assert json.loads(path.read_text()) == {"a": 1, "b": 2, "c": 3}


def test_results_of_another_suite_version_are_not_resumed(tmp_path):
    path = tmp_path / "results.json"
    Results(path, {"suites": {"standard": 5}}).get("a", lambda: 1)
    assert Results(path, {"suites": {"standard": 5}}).get("a", lambda: 2) == 1
    with pytest.raises(SystemExit, match=r'was made with .*"standard": 5'):
        Results(path, {"suites": {"standard": 6}})
