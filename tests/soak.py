"""Kills a run at random moments, resumes it each time, and compares it with an unbroken run."""

import argparse
import csv
import glob
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

import gbn_keras  # noqa: F401  (registers the gated layer)

RECIPE = """
train_examples = 2560
validation_examples = 64
epochs = 2
steps = 3
crop = 2
warmup_epochs = 1
schedule = "thirds"
averaging = 0.9
keep_best = true
checkpoint_minutes = 0
suite = "quick"
examples = 8
"""
# For each phase: the files whose appearance begins it, and the longest wait before the kill.
PHASES = {
    "starting": ("", 8.0),
    "mid-epoch": ("checkpoints/.partial-*", 0.7),
    "mid-write": ("checkpoints/.partial-*", 0.0),
    "exporting": (".partial-*/*model*", 0.05),
    "evaluating": ("record.sqlite*", 3.0),
}


def _start(recipe: Path, run: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "training.run", str(recipe), "--out", str(run), "--resume"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def matches(run: Path, pattern: str) -> set[str]:
    """In a live run. `Path.glob` fails if a draft folder goes while it is being listed."""
    return set(glob.glob(pattern, root_dir=run))  # noqa: PTH207


def _kill_in(phase: str, recipe: Path, run: Path, chance: random.Random) -> bool:
    """Whether the run was still going."""
    pattern, longest_wait = PHASES[phase]
    before = matches(run, pattern) if phase in ("exporting", "evaluating") else set()
    process = _start(recipe, run)
    # The last kill's draft marks nothing, and the run removes it as it starts.
    while "checkpoints" in pattern and process.poll() is None and matches(run, pattern):
        time.sleep(0.001)
    while pattern and process.poll() is None and not matches(run, pattern) - before:
        time.sleep(0.001)
    time.sleep(chance.uniform(0, longest_wait))
    status = process.poll()
    process.kill()
    process.wait()
    if status:
        raise SystemExit(f"A resumed run failed with status {status}.")
    return status is None


def _outcome(run: Path) -> tuple[np.ndarray, list[dict[str, str]], Any]:
    weights = keras.saving.load_model(run / "model.keras").get_weights()
    epochs = list(csv.DictReader((run / "history.csv").read_text().splitlines()))
    report = json.loads((run / "report.json").read_text())
    return np.concatenate([each.ravel() for each in weights]), epochs, report["norms"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, order = random.Random(arguments.seed), list(PHASES)
    phases = sorted(itertools.islice(itertools.cycle(order), arguments.kills), key=order.index)
    with tempfile.TemporaryDirectory() as name:
        recipe, whole, broken = (Path(name, each) for each in ("recipe.toml", "whole", "broken"))
        recipe.write_text(RECIPE)
        kills = [phase for phase in phases if _kill_in(phase, recipe, broken, chance)]
        if any(_start(recipe, run).wait() for run in (broken, whole)):
            raise SystemExit("A run failed.")
        (weights, epochs, norms), (expected, _, expected_norms) = _outcome(broken), _outcome(whole)
    difference = float(np.abs(weights - expected).max())
    numbers = [int(epoch["epoch"]) for epoch in epochs]
    print(f"{len(kills)} kills: {', '.join(f'{kills.count(phase)} {phase}' for phase in order)}")
    print(
        f"Largest weight difference {difference:.1e}; epochs {numbers}; "
        f"same report: {norms == expected_norms}"
    )
    is_same = difference <= 1e-5 and numbers == [1, 2] and norms == expected_norms
    return int(not is_same or len(kills) < arguments.kills)


if __name__ == "__main__":
    sys.exit(main())
