"""`gbn-train` where TensorFlow is not installed."""

import shutil
import sys

import keras
import numpy as np
import pytest

from tests.commands.tools import history, refused, report, weights, write_project
from training import run
from training.runs import checkpoints

pytestmark = pytest.mark.skipif(keras.backend.backend() != "jax", reason="run by `make test-jax`")


def test_a_run_resumed_in_mid_epoch_ends_as_an_unbroken_one(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checkpoints, "KEPT", 100)
    keys = 'epochs = 3\ncheckpoint_minutes = 0\naveraging = 0.5\nschedule = "cosine"\ncrop = 1\n'
    whole = tmp_path / "whole"
    # Batches of 11 divide the images evenly, so each step is compiled once.
    assert run.main([write_project(tmp_path, keys), "--batch-size", "11", "--out", str(whole)]) == 0
    assert "not exported: that needs TensorFlow" in capsys.readouterr().out
    assert history(whole)[-1]["loss"] < history(whole)[0]["loss"]
    assert report(whole)["union"] <= report(whole)["clean"] > 0.6

    broken = tmp_path / "broken"
    (broken / "checkpoints").mkdir(parents=True)
    for name in "config.toml", "checkpoints/epoch-00001-batch-00000003.npz":
        shutil.copy(whole / name, broken / name)
    assert run.main(["--out", str(broken), "--resume"]) == 0
    assert "Resuming after 1 epoch(s) and 3 batch(es)" in capsys.readouterr().out
    np.testing.assert_array_equal(weights(broken), weights(whole))
    assert history(broken) == history(whole)
    assert report(broken)["norms"] == report(whole)["norms"]
    assert "tensorflow" not in sys.modules


def test_several_machines_are_refused(tmp_path, monkeypatch, capsys):
    workers = '{"worker": ["", ""]}'  # Only their number is read.
    config = f'{{"cluster": {workers}, "task": {{"type": "worker", "index": 0}}}}'
    monkeypatch.setenv("TF_CONFIG", config)
    recipe = write_project(tmp_path)
    assert "only on TensorFlow" in refused(run.main, capsys, recipe, "--out", tmp_path / "out")
