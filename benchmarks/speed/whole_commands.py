"""Time and peak memory of whole commands, at 1 and 10 times the images."""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from training.data import load_data

# A child's peak memory starts at its parent's, so a small process stands between.
_LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def _measured(work: str, *arguments: object) -> dict[str, Any]:
    start = time.perf_counter()
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", *map(str, arguments)]
    kibibytes = int(subprocess.check_output(command))
    return {"work": work, "seconds": time.perf_counter() - start, "peak_gb": kibibytes / 2**20}


def scaling_rows(cifar10: str | None) -> list[dict[str, Any]]:
    """The larger sets repeat the packaged digits. Short attacks show any other growth sooner."""
    data, rows = load_data("mnist-sample"), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arrays: dict[str, Any] = {}
        for part, split, copies in (("train", data.train, 10), ("test", data.test, 2)):
            arrays[f"x_{part}"] = np.tile(
                (split.images(slice(None)) * 255).round().astype("uint8"), (copies, 1, 1, 1)
            )
            arrays[f"y_{part}"] = np.tile(split.labels, copies)
        np.savez(folder / "digits.npz", **arrays)
        flags: tuple[object, ...]
        (folder / "short.toml").write_text(
            'choose = false\nsteps = 1\nepochs = 1\nsuite = "none"\n'
        )
        train = ("training.run", folder / "short.toml")
        for count in (9_500, 95_000):
            flags = (
                "--data",
                folder / "digits.npz",
                "--train-examples",
                count,
                "--out",
                folder / str(count),
            )
            rows.append(_measured(f"Training LeNet, one epoch of {count:,} images", *train, *flags))
        for count in (200, 2000):
            flags = ("--suite", "pgd", "--examples", count, "--out", folder / f"report{count}")
            rows.append(
                _measured(
                    f"The pgd suite on {count:,} images",
                    "training.evaluate",
                    folder / "9500",
                    *flags,
                )
            )
        if cifar10:
            flags = ("--data", cifar10, "--train-examples", 640, "--out", folder / "cifar10")
            work = "Training ResNet-20, 10 steps with all of CIFAR-10 loaded"
            rows.append(_measured(work, *train, "--model", "resnet20", *flags))
    return rows


def photo_rows(photos: Path) -> list[dict[str, Any]]:
    """One epoch with the automatic choices, on the photos and on ten links to each."""
    rows, files = [], [path for path in photos.glob("*/*") if path.is_file()]
    with tempfile.TemporaryDirectory() as name:
        for copies in (1, 10):
            folder = Path(name, str(copies))
            for copy, path in itertools.product(range(copies), files):
                link = folder / "photos" / path.parent.name / f"{copy}-{path.name}"
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.resolve())
            flags = ("--data", folder / "photos", "--epochs", 1, "--suite", "none")
            work = f"One epoch on {copies * len(files):,} photos"
            rows.append(_measured(work, "training.run", *flags, "--out", folder / "run"))
    return rows
