"""`gbn-fast` against `fast` with the automatic choices, on three seeds.

It decides the automatic method, so it judges held-out training images, other ones for each seed.
The two steps cost the same, so equal epochs are equal time; the results hold both times.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np

from training import run
from training.data import hold_out, load_data

METHODS, SEEDS = ("gbn-fast", "fast"), (0, 1, 2)
SIZE, EPOCHS, JUDGED = 48, 10, 100


def train(source: str, method: str, seed: int, out: Path) -> None:
    rest, held = hold_out(load_data(source, (SIZE, SIZE)).train, JUDGED * len(SEEDS), seed=1)
    arrays = {}
    for part, split in (
        ("train", rest),
        ("test", held.take(slice(JUDGED * seed, JUDGED * (seed + 1)))),
    ):
        arrays[f"x_{part}"] = (split.images(slice(None)) * 255).round().astype("uint8")
        arrays[f"y_{part}"] = split.labels
    out.mkdir(parents=True, exist_ok=True)
    data = out / f"{method}-{seed}.npz"
    np.savez(data, **arrays)
    flags = {
        "data": data,
        "method": method,
        "seed": seed,
        "epochs": EPOCHS,
        "out": data.with_suffix(""),
    }
    if status := run.main([*(f"--{name}={value}" for name, value in flags.items()), "--resume"]):
        raise SystemExit(status)


def summary(folder: Path) -> dict[str, object]:
    report = json.loads((folder / "report.json").read_text())
    epochs = csv.DictReader((folder / "history.csv").read_text().splitlines())
    return {
        "clean": report["clean"],
        **{norm: entry["accuracy"] for norm, entry in report["norms"].items()},
        "union": report["union"],
        "broken by gate-aware attacks": sum(
            row["added"] for row in report["attacks"] if row["access"] == "gate-aware"
        ),
        "gate accuracies": report.get("gate_accuracies"),
        "training seconds": round(sum(float(row["seconds"]) for row in epochs)),
        "warnings": report["warnings"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs="*", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--out", type=Path, default=Path("runs/photo-comparison"))
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for method in arguments.methods:
            train(arguments.data, method, seed, arguments.out)
    finished = sorted(path.parent for path in arguments.out.glob("*/report.json"))
    text = json.dumps({folder.name: summary(folder) for folder in finished}, indent=1)
    (arguments.out / "comparison.json").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
