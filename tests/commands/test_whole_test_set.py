"""The figures beyond those of the attacked images, against NumPy on a linear model."""

import csv
import json
import shutil

import numpy as np
import pytest

import gbn_keras as gbn
from gbn_keras.evaluation.diagnosis import clean_warnings
from gbn_keras.evaluation.report import CleanResult
from tests.calling.tools import IMAGES, LABELS, SHAPE, THREAT, expected_logits, linear
from tests.commands.tools import report, write_project
from training import evaluate
from training.reporting import assessment, settings
from training.run import main as train

SORTED = np.repeat([0, 1, 2], [140, 25, 8])
PIXELS = np.random.default_rng(0).integers(0, 256, (len(SORTED), *SHAPE), "uint8")
IS_RIGHT = expected_logits(PIXELS / 255).argmax(1) == SORTED


def by_class(values, labels):
    return np.mean([values[labels == label].mean() for label in set(labels)])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", x_test=PIXELS, y_test=SORTED)
    linear().save("model.keras")

    def run(flags):
        command = f"model.keras --data d.npz --linf 1/255 --out out --suite none {flags}"
        assert evaluate.main(command.split()) == 0
        with (tmp_path / "out" / "images.csv").open() as stream:
            return report(tmp_path / "out"), list(csv.DictReader(stream))

    return run


def places(table):
    return [int(row["index"]) for row in table]


def test_a_sorted_unequal_test_set_gets_true_figures(run, tmp_path, capsys):
    found, table = run("--examples 30 --suite pgd --resize pad")
    rows, survives = places(table), np.array([int(row["linf_survives"]) for row in table])
    assert np.bincount(SORTED[rows]).tolist() == [25, 4, 1]
    assert (found["examples"], found["test_examples"], found["is_complete"]) == (30, 173, True)
    assert (found["clean"], found["test_clean"]) == (IS_RIGHT[rows].mean(), IS_RIGHT.mean())
    assert found["test_balanced_clean"] == pytest.approx(by_class(IS_RIGHT, SORTED))
    assert found["balanced"] == pytest.approx(
        {"clean": by_class(IS_RIGHT[rows], SORTED[rows]), "union": by_class(survives, SORTED[rows])}
    )
    assert "--resize pad" in found["settings"]["command"]
    for text in capsys.readouterr().out, (tmp_path / "out" / "report.html").read_text():
        assert "all 173 test images" in text and f"{by_class(IS_RIGHT, SORTED):.1%}" in text
        assert "rarest class has only 1 of" in text and "stratified sample of 30" in text
    for count in (173, 5):
        found, table = run(f"--examples {count}")
        assert places(table)[:30] == rows[:count] and found["test_clean"] == IS_RIGHT.mean()


def test_an_earlier_evaluation_goes_on_with_its_first_images(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(settings, "data_rules", lambda folder, of_run: 1)
        run("--examples 10")
    assert "data_rules" not in json.loads((tmp_path / "out" / "settings.json").read_text())
    found, table = run("--examples 20")
    assert places(table) == list(range(20)) and found["test_clean"] == IS_RIGHT.mean()
    assert any("1 of the model's 3 classes" in warning for warning in found["warnings"])


def test_a_part_is_never_given_as_the_whole(run, monkeypatch, capsys):
    monkeypatch.setattr(assessment, "CLEAN_PASS_LEAST_SECONDS", 0)
    found, _ = run("--examples 10 --minutes 1e-12")
    assert (found["test_examples"], found["test_clean"]) == (173, None)
    assert "on only 10 of the 173 test images" in capsys.readouterr().out
    assert run("--examples 10")[0]["test_clean"] == IS_RIGHT.mean()


def test_a_report_is_incomplete_without_time_or_gradients():
    assert not gbn.evaluate(linear(), IMAGES, LABELS, THREAT, "pgd", minutes=1e-9).is_complete
    box = gbn.BlackBox(expected_logits)
    assert not gbn.evaluate(box, IMAGES[:2], LABELS[:2], THREAT, "quick").is_complete
    assert gbn.evaluate(box, IMAGES[:2], LABELS[:2], THREAT, "none").is_complete


def test_one_answer_for_everything_is_told_from_a_common_class():
    labels = (np.arange(200) < 10).astype(int)
    [warning] = clean_warnings(CleanResult(labels, labels * 0), 2, False)
    assert "class 0 for 200 of 200" in warning and "accuracy is 50%" in warning
    assert clean_warnings(CleanResult(labels, (np.arange(200) < 4).astype(int)), 2, False) == []


def test_the_scale_is_not_blamed_for_a_model_just_trained():
    guesses = CleanResult(np.arange(100) % 2, np.arange(100) // 50)
    [given], [trained] = (clean_warnings(guesses, 2, each) for each in (False, True))
    assert "scale" in given and "near chance" in trained and "scale" not in trained


def test_a_runs_record_goes_on_in_a_new_folder_though_the_test_set_is_sorted(tmp_path):
    recipe = write_project(tmp_path, 'method = "vanilla"\nepochs = 1\nexamples = 6\n')
    data = dict(np.load(tmp_path / "data.npz"))
    rows = np.argsort(data["y_test"])
    np.savez(tmp_path / "data.npz", **data | {key: data[key][rows] for key in ("x_test", "y_test")})
    first, more = tmp_path / "first", tmp_path / "more"
    assert train([recipe, "--suite", "none", "--out", str(first)]) == 0
    more.mkdir()
    for name in ("record.json", "record.sqlite"):
        shutil.copy(first / name, more)
    flags = ["--suite", "none", "--examples", "6", "--out", str(more)]
    assert evaluate.main([str(first), *flags]) == 0
    assert report(more)["data_digest"] == report(first)["data_digest"]
