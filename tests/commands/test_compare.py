import csv
import io
import json

import pytest
from PIL import Image
from scipy import stats

from tests.commands.tools import refused
from training import compare


def fake_run(folder, union, recipe=None, **changes):
    folder.mkdir()
    summary = {
        "format": 1, "suite": "standard", "suite_version": 1, "data_digest": "abc", "examples": 200,
        "clean": 0.9, "union": union, "warnings": [], "weights": 1234,
        "norms": {"linf": {"radius": 0.3, "accuracy": union, "attacks": {}}},
    }  # fmt: skip
    (folder / "report.json").write_text(json.dumps(summary | changes))
    if recipe is not None:
        (folder / "config.toml").write_text(f"format = 1\n{recipe}")
        (folder / "history.csv").write_text("epoch,seconds\n1,50\n2,70\n")
    return str(folder)


def test_seeds_are_grouped_and_rows_are_ranked(tmp_path, capsys):
    runs = [
        fake_run(tmp_path / str(seed), union, f"seed = {seed}")
        for seed, union in enumerate([0.1, 0.2, 0.3])
    ]
    runs += [fake_run(tmp_path / "pinf", 0.5, 'method = "pgd"\ntrain_norms = ["linf"]')]
    assert compare.main([*runs, runs[0], "--out", str(tmp_path / "out")]) == 0
    assert "20.0 ± 10.0" in capsys.readouterr().out
    first, second = csv.DictReader(io.StringIO((tmp_path / "out" / "comparison.csv").read_text()))
    assert (first["method"], second["method"], second["runs"]) == ("pgd linf", "gbn", "3")
    figures = [
        float(second[key])
        for key in ("union", "union_std", "union_low", "training_seconds", "weights")
    ]
    assert figures == pytest.approx([0.2, 0.1, stats.beta.ppf(0.025, 40, 161), 120, 1234], abs=1e-6)
    assert "| pgd linf" in (tmp_path / "out" / "comparison.md").read_text()
    assert Image.open(tmp_path / "out" / "comparison.png").width > 500
    assert "already exists" in refused(compare.main, capsys, *runs, "--out", tmp_path / "out")


def test_version_4_compares_under_both_its_names_and_a_cut_run_is_marked(tmp_path, capsys):
    old = fake_run(tmp_path / "a", 0.5, suite_version=4)
    new = fake_run(tmp_path / "b", 0.6, suite="standard-4", suite_version=4, untried=[{}])
    lacking = {"untried": [{"lacking": "gradient"}], "is_complete": False}
    part = fake_run(tmp_path / "c", 0.7, suite_version=4, **lacking)
    assert compare.main([old, new, part]) == 0
    printed = capsys.readouterr().out
    assert printed.count("(time ran out)") == printed.count("(some attacks could not run)") == 1


def test_further_figures_are_shown_where_every_run_has_them(tmp_path, capsys):
    def rows(*runs):
        assert compare.main([*runs, "--format", "csv"]) == 0
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    classes = [
        {"examples": 190, "clean": 1, "union": 0.8},
        {"examples": 10, "clean": 0.2, "union": 0},
    ]
    whole = {"test_examples": 1000, "test_clean": 0.95, "test_balanced_clean": 0.55}
    new = fake_run(tmp_path / "new", 0.76, classes=classes, **whole)
    [row] = rows(new)
    names = "balanced_clean", "balanced_union", "test_balanced_clean", "test_clean_low"
    expected = [0.6, 0.4, 0.55, stats.beta.ppf(0.025, 950, 51)]
    assert [float(row[name]) for name in names] == pytest.approx(expected, abs=1e-6)
    row, _ = rows(new, fake_run(tmp_path / "old", 0.5, classes=classes))
    assert "balanced_union" in row and "test_clean" not in row
    assert compare.main([new, "--out", str(tmp_path / "out")]) == 0
    assert "The rarest class has 10 of the 200 images" in capsys.readouterr().out


def test_a_name_stays_text(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fake_run(tmp_path / "=1+1|<b>$", 0.5)
    assert compare.main(["=1+1|<b>$", "--out", "out"]) == 0
    assert "\n'=1+1|<b>$," in (tmp_path / "out" / "comparison.csv").read_text()
    assert r"=1+1\|\<b\>" in (tmp_path / "out" / "comparison.md").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_digest": "xyz"}, "data_digest (abc against xyz)"),
        ({"suite": "quick"}, "suite (standard against quick)"),
        ({"suite_version": 2}, "suite_version"),
        ({"norms": {"linf": {"radius": 0.1, "accuracy": 0.5}}}, "radii"),
        ({"format": 2}, "format 2"),
        ({"norms": None}, "damaged"),
    ],
)
def test_runs_that_do_not_compare_are_refused(tmp_path, capsys, changes, message):
    runs = [fake_run(tmp_path / "a", 0.5), fake_run(tmp_path / "b", 0.5, **changes)]
    assert message in refused(compare.main, capsys, *runs)


def test_seeds_of_one_budget_share_a_row_whatever_the_clock_chose(tmp_path, capsys):
    recipes = [f"seed = {n}\nminutes = 5.0\nepochs = {n}\nvalidate_every = {n}" for n in (1, 2)]
    runs = [fake_run(tmp_path / str(n), 0.5, recipe) for n, recipe in enumerate(recipes)]
    assert compare.main([*runs, "--format", "csv"]) == 0
    (row,) = capsys.readouterr().out.splitlines()[1:]
    assert row.startswith("gbn,2,")
