import csv
import json
import os
import subprocess
import sys
import time

import keras
import numpy as np
from keras import layers

from tests.helpers import ROOT, flat_weights
from tests.soak import matches

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}


def write_project(folder, recipe=""):
    """Tiny data, a tiny model to start from, and a recipe that trains it in a moment."""
    random = np.random.default_rng(0)
    labels = np.arange(130) % 3
    images = (
        random.random((130, 6, 6, 1)) + np.eye(3)[labels].repeat(2, 1)[:, :, None, None]
    ) * 127
    images = images.astype("uint8")
    np.savez(
        folder / "data.npz",
        x_train=images[:110],
        y_train=labels[:110],
        x_test=images[110:],
        y_test=labels[110:],
    )
    stack = [
        layers.Flatten(),
        layers.Dense(8),
        layers.BatchNormalization(momentum=0.5),
        layers.ReLU(),
    ]
    keras.Sequential([keras.Input((6, 6, 1)), *stack, layers.Dropout(0.1), layers.Dense(3)]).save(
        folder / "start.keras"
    )
    (folder / "recipe.toml").write_text(
        "choose = false\n"
        'data = "data.npz"\nmodel = "start.keras"\nlinf = 0.15\nsteps = 2\nbatch_size = 14\n'
        f'learning_rate = 0.02\nsuite = "pgd"\n{recipe}'
    )
    return str(folder / "recipe.toml")


def start(*arguments, **options):
    options.setdefault("env", ENVIRONMENT)
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode == status, output[-3000:]
    return output


def wait_for(process, folder, pattern):
    deadline = time.monotonic() + 300
    while not matches(folder, pattern):
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.005)


def weights(run):
    return flat_weights(keras.saving.load_model(run / "model.keras"))


def history(run):
    with (run / "history.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    return [{key: float(value) for key, value in row.items() if key != "seconds"} for row in rows]


def report(folder):
    return json.loads((folder / "report.json").read_text())


def snapshot(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def refused(main, capsys, *arguments, status=2):
    """The one line that a command prints as it fails."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == status
    (line,) = capsys.readouterr().err.strip().splitlines()
    return line
