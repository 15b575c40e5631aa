"""What `gbn-evaluate` and `gbn-compare` make of the record."""

import csv
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from tests.calling.tools import IMAGES, KERNEL, expected_logits, linear
from tests.commands.tools import refused, report, snapshot
from tests.helpers import ROOT
from training import compare, evaluate

PIXELS = (IMAGES * 255).round().astype("uint8")
NAMES = ["=a", "b<i>", "c"]
COMMAND = ["model.keras", "--data", "photos", "--linf", "4/255", "--suite", "quick"]
OLD = ROOT / "tests" / "fixtures" / "format-1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, label in enumerate(expected_logits(PIXELS / 255).argmax(1)):
        path = tmp_path / "photos" / "test" / NAMES[label] / f"{number}, ü.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[number]).save(path)
    linear().save("model.keras")
    return tmp_path


def table(out):
    with (out / "images.csv").open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def test_the_table_the_page_and_the_saved_examples_agree(folder):
    assert evaluate.main([*COMMAND, "--out", "a", "--8-bit", "--curves", "--save-examples"]) == 0
    rows, saved = table(folder / "a"), np.load(folder / "a" / "adversarial.npz")
    assert np.mean([int(row["linf_survives"]) for row in rows]) == report(folder / "a")["union"] < 1
    for row, clean in zip(rows, saved["images"], strict=True):
        assert (np.asarray(Image.open(folder / "photos" / row["file"])) == clean * 255).all()
        assert (float(row["linf_smallest"]) > 4 / 255) == int(row["linf_survives"])
        assert row["linf_attack"] in row["linf_tried"].split() and int(row["linf_passes"]) > 0
    assert {row["class"] for row in rows} == {"'=a", "b<i>", "c"}
    levels = (saved["linf"] * 255).round()
    assert np.abs(levels - saved["images"] * 255).max() == pytest.approx(4, abs=1e-4)
    assert ((expected_logits(levels).argmax(1) != saved["labels"]) == saved["linf_broken"]).all()
    page = (folder / "a" / "report.html").read_text()
    shown = [rows[int(index)] for index in re.findall(r"Image (\d+), test/", page)]
    broken = [float(row["linf_smallest"]) for row in rows if row["linf_survives"] == "0"]
    assert [float(row["linf_smallest"]) for row in shown] == sorted(broken)[:9] and shown
    assert "b<i>" not in page and Image.open(folder / "a" / "curves.png").width > 300


def test_a_folder_takes_more_images_and_a_stronger_suite_but_no_other_data(folder, capsys):
    assert evaluate.main([*COMMAND, "--out", "a", "--examples", "10"]) == 0
    first = table(folder / "a")
    assert evaluate.main([*COMMAND, "--out", "a", "--suite", "standard"]) == 0
    assert (report(folder / "a")["examples"], report(folder / "a")["suite_version"]) == (24, 6)
    for old, new in zip(first, table(folder / "a"), strict=False):
        assert new["linf_tried"].startswith(old["linf_tried"])
        assert old["linf_survives"] == "1" or old == new
    before = snapshot(folder / "a")
    Image.fromarray(PIXELS[0] // 2).save(folder / "photos" / first[0]["file"])
    for count in (24, 5):
        line = refused(evaluate.main, capsys, *COMMAND, "--out", "a", "--examples", count)
        assert "data" in line and snapshot(folder / "a") == before


def test_a_folder_takes_other_radii_and_seeds_but_no_other_model(folder, capsys):
    command = [*COMMAND[1:], "--suite", "pgd", "--out", "a"]
    assert evaluate.main(["model.keras", *command]) == 0
    first = report(folder / "a")["union"]
    assert evaluate.main(["model.keras", *command, "--linf", "8/255", "--seed", "1"]) == 0
    assert report(folder / "a")["union"] < first == report(folder / "a" / "earlier-1")["union"]
    before = snapshot(folder / "a")
    linear(kernel=2 * KERNEL).save("other.keras")
    capsys.readouterr()
    assert evaluate.main(["other.keras", *command]) == 2 and snapshot(folder / "a") == before
    assert "of another model: its weights differ" in capsys.readouterr().err


def test_a_requirement_decides_the_status(folder, capsys):
    command = [*COMMAND, "--out", "a", "--require", "clean=1"]
    assert evaluate.main(command) == 0
    union = report(folder / "a")["union"]
    assert evaluate.main([*command, "--require", f"union={union}"]) == 0
    line = refused(evaluate.main, capsys, *command, "--require", f"linf={union + 0.01}", status=3)
    assert "linf is" in line
    for wrong in ("l2=0.1", "union=40", "union", "all=0.1"):
        assert "--require" in refused(evaluate.main, capsys, *command, "--require", wrong)
    timed = [*COMMAND, "--out", "b", "--require", "union=0.1"]
    assert evaluate.main([*timed, "--minutes", "1e-6"]) == 3
    assert "images that were not attacked" in capsys.readouterr().err
    assert evaluate.main(timed) == 0 and report(folder / "b")["union"] == union


@pytest.mark.slow
def test_curves_need_no_radius_and_a_surrogate_may_be_any_file(folder):
    flags = ["--suite", "none", "--curves", "--surrogate", "model.keras", "--examples", "4"]
    assert evaluate.main([*COMMAND[:3], *flags, "--out", "a"]) == 0
    assert all(0 < float(row["l2_smallest"]) < np.inf for row in table(folder / "a"))
    assert "--surrogate model.keras" in report(folder / "a")["settings"]["command"]


def test_compare_pairs_the_images(folder, capsys):
    shaken = KERNEL + np.random.default_rng(1).normal(size=KERNEL.shape)
    linear(kernel=shaken - shaken.mean(0)).save("other.keras")
    assert evaluate.main([*COMMAND, "--out", "a"]) == 0
    assert evaluate.main(["other.keras", *COMMAND[1:], "--out", "b"]) == 0
    a, b = (np.array([row["linf_survives"] == "1" for row in table(folder / n)]) for n in "ab")
    fewer, both = min((a & ~b).sum(), (b & ~a).sum()), (a != b).sum()
    capsys.readouterr()
    assert compare.main(["a", "b", "--format", "csv"]) == 0
    _, second = csv.DictReader(io.StringIO(capsys.readouterr().out))
    expected = min(2 * stats.binom.cdf(fewer, both, 0.5), 1)
    assert float(second["p_value_against_best"]) == pytest.approx(expected) and both > 0
    shutil.copytree(folder / "a", folder / "c")
    assert compare.main(["a", "c"]) == 0
    assert "c: cannot be told apart (worse on 0 images" in capsys.readouterr().out


def test_a_finished_folder_of_the_first_release_keeps_its_report_and_can_grow(tmp_path, capsys):
    out = shutil.copytree(OLD / "evaluated", tmp_path / "out")
    command = [
        str(OLD / "run"),
        "--data",
        str(OLD / "data.npz"),
        "--linf",
        "0.3",
        "--out",
        str(out),
    ]
    before = snapshot(out)
    assert "differs in model" in refused(evaluate.main, capsys, OLD / "start.keras", *command[1:])
    assert snapshot(out) == before
    assert evaluate.main([*command, "--suite", "quick"]) == 0
    old = json.loads((out / "earlier-1" / "report.json").read_text())
    assert old == report(OLD / "evaluated") and report(out)["examples"] > 10
    survivors = sum(row["linf_survives"] == "1" for row in table(out)[:10])
    assert survivors <= 10 * old["union"] < 10 and "earlier" in {
        row["linf_attack"] for row in table(out)
    }


@pytest.mark.slow
def test_an_unfinished_folder_of_the_first_release_keeps_its_examples(tmp_path):
    out = shutil.copytree(OLD / "interrupted", tmp_path / "out")
    [batch] = out.glob("evaluation/*.npz")
    rows = np.load(batch)[f"{batch.stem}/rows"]
    command = [OLD / "run", "--data", OLD / "data.npz", "--suite", "pgd", "--out", out]
    assert evaluate.main(list(map(str, command))) == 0
    assert len(rows) and {table(out)[row]["linf_attack"] for row in rows} == {"apgd-ce"}


def test_a_record_of_suites_that_are_gone_goes_on_and_is_not_mixed_up(tmp_path, capsys):
    """The second release ran version 5 of `standard` in this folder, and then `standard-4`."""
    stored = ROOT / "tests" / "fixtures" / "record-1"
    out = shutil.copytree(stored, tmp_path / "out")
    command = [OLD / "run", "--data", OLD / "data.npz", "--linf", 0.25, "--examples", 12]
    command = [*map(str, command), "--suite", "pgd", "--out", str(out)]
    assert evaluate.main(command) == 0
    assert report(out / "earlier-1") == report(stored) and 0 < report(stored)["union"] < 1
    for old, new in zip(table(stored), table(out), strict=True):
        assert float(new["linf_smallest"]) <= float(old["linf_smallest"])
    assert any("from another suite, version" in note for note in report(out)["notes"])
    assert compare.main([str(stored), str(out / "earlier-1")]) == 0
    assert "suite standard, version 4" in capsys.readouterr().out
    assert "suite_version (4 against 2)" in refused(compare.main, capsys, stored, out)
    before = snapshot(out)
    assert evaluate.main(command) == 0
    assert "is finished" in capsys.readouterr().out and snapshot(out) == before
