"""A run whose statistics lag ends with a sound model, however it was interrupted."""

import shutil

import keras
import numpy as np
from keras import layers

from tests.commands.tools import history, report, weights, write_project
from training import run
from training.runs import pipeline


def test_a_resumed_run_ends_as_an_unbroken_one_and_reports_the_saved_model(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "EXPORTS", {})
    recipe = write_project(tmp_path, 'epochs = 2\nmethod = "fast"\n')
    stack = [layers.Rescaling(0.2, 9.0), layers.BatchNormalization(), layers.Dropout(0.1)]
    start = keras.Sequential([keras.Input((6, 6, 1)), layers.Flatten(), *stack, layers.Dense(3)])
    start.save(tmp_path / "start.keras")
    whole = tmp_path / "whole"
    assert run.main([recipe, "--suite", "none", "--linf", "0.02", "--out", str(whole)]) == 0
    first, last = (row["val_clean_accuracy"] for row in history(whole))
    assert first < 0.7 and last > 0.9 and report(whole)["clean"] > 0.9

    broken = shutil.copytree(whole, tmp_path / "broken")
    for path in [broken / "report.json", broken / "model.keras", *broken.glob("*/epoch-00002*")]:
        path.unlink()
    assert run.main(["--out", str(broken), "--resume"]) == 0
    np.testing.assert_array_equal(weights(broken), weights(whole))
    assert history(broken) == history(whole)

    # As if an older release had saved the model with its lagging statistics.
    for path in [broken / "report.json", *broken.glob("record.*")]:
        path.unlink()
    start.save(broken / "model.keras")
    assert run.main(["--out", str(broken), "--resume"]) == 0
    assert report(broken)["clean"] < 0.7
