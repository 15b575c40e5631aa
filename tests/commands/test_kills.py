"""Real processes, really killed. `make soak` does the same at 20 random moments."""

import os
import shutil
import signal

import numpy as np
import pytest

from tests.commands.tools import finish, history, report, start, wait_for, weights, write_project
from tests.soak import matches
from training import run


def test_watching_a_run_outlasts_a_draft_that_goes_as_it_is_listed(tmp_path, monkeypatch):
    for draft in (".partial-gone", ".partial-kept"):
        (tmp_path / draft).mkdir()
        (tmp_path / draft / "epoch-1").touch()
    gone, scandir = tmp_path / ".partial-gone", os.scandir

    def too_late(path):
        if str(path) == str(gone):
            monkeypatch.undo()
            shutil.rmtree(gone)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", too_late)
    assert matches(tmp_path, ".partial-*/epoch-*") == {".partial-kept/epoch-1"}
    assert not gone.exists()


@pytest.mark.slow
def test_a_run_killed_again_and_again_equals_an_unbroken_one(tmp_path):
    # All the state that there is: a falling rate, RAMP's weights, an average and a best epoch.
    recipe = write_project(
        tmp_path,
        'method = "ramp"\nepochs = 30\nschedule = "plateau"\naveraging = 0.9\nkeep_best = true\n'
        "warmup_epochs = 2\ncheckpoint_minutes = 0\ncrop = 1\n",
    )
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run.main([recipe, "--out", str(whole)]) == 0
    process = start("-m", "training.run", recipe, "--out", broken)
    wait_for(process, broken, "config.toml")
    process.kill()
    finish(process, -signal.SIGKILL)
    command = ["-m", "training.run", "--out", broken, "--resume"]

    process = start(*command)
    wait_for(process, broken, "checkpoints/epoch-0000[1-9]*")
    process.terminate()
    assert "with a checkpoint" in finish(process, 128 + signal.SIGTERM)
    for moment in ("checkpoints/.partial-*/epoch-000[12]*", "model.keras"):
        process = start(*command)
        wait_for(process, broken, moment)
        process.kill()
        finish(process, -signal.SIGKILL)
    assert run.main(list(map(str, command[2:]))) == 0

    np.testing.assert_allclose(weights(broken), weights(whole), atol=1e-5)
    assert history(broken) == [pytest.approx(row, abs=1e-5) for row in history(whole)]
    assert report(broken)["norms"] == report(whole)["norms"]
    assert not list(broken.rglob(".partial-*"))
