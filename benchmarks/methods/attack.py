"""Attacks the kept weights of every method with `standard`, and prints their table.

Repeat the command to go on. A kill loses the work on one model.
"""

import argparse
from pathlib import Path
from typing import Any

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras
import numpy as np

from benchmarks.manual.comparison_table import comparison_table
from benchmarks.measurements import Results, image_count, suite_versions
from tests.reference_models import PAPER_THREAT, first_test_images


def attacked(
    file: Path,
    images: np.ndarray,
    labels: np.ndarray,
    threat: gbn.ThreatModel,
    record: Path | None = None,
) -> dict[str, Any]:
    model = keras.saving.load_model(file, compile=False)
    report = gbn.evaluate(model, images, labels, threat, "standard", record=record, verbose=True)
    # A digit for each image, for the paired tests.
    survives = {n: "".join(map(str, each.astype(int))) for n, each in report.survives.items()}
    return {"clean": report.clean, "survives": survives, "warnings": report.warnings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="a folder of files named METHOD-SEED.keras")
    parser.add_argument("--data", default="mnist-sample", help="in any form of --data")
    parser.add_argument("--examples", type=image_count, default=300, help="test images")
    parser.add_argument("--only", nargs="+", metavar="METHOD", help="attacks only these")
    parser.add_argument("--results", type=Path, default=Path("runs/comparison.json"))
    arguments = parser.parse_args()
    files = {
        tuple(file.stem.rsplit("-", 1)): file
        for file in sorted(arguments.weights.glob("*-[0-9].keras"))
    }
    names = {name for name, _ in files}
    if missing := [name for name in arguments.only or () if name not in names]:
        parser.error(f"{arguments.weights} has no weights of {', '.join(missing)}.")
    if not files:
        parser.error(f"{arguments.weights} holds no file named METHOD-SEED.keras.")
    images, labels = first_test_images(arguments.data, arguments.examples)
    settings = {"examples": len(labels), "suites": suite_versions("standard")}
    results = Results(arguments.results, settings)
    for (name, seed), file in files.items():
        if name in (arguments.only or names):
            results.get(f"{name}/{seed}", attacked, file, images, labels, PAPER_THREAT)
    print(comparison_table(results.known), end="")


if __name__ == "__main__":
    main()
