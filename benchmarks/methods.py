"""Trains every method briefly at small radii, and prints the comparison. It can be resumed."""

import argparse
import sys
from pathlib import Path

from gbn_keras.methods import METHODS
from training import compare, run

FLAGS = ["--epochs", "3", "--l1", "3", "--l2", "0.7", "--linf", "0.1"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    folder = parser.parse_args().out
    runs = {name: ["--method", name] for name in METHODS}
    for name in ("pgd", "trades"):
        runs[name] += ["--train-norms", "linf"]
    for name, flags in runs.items():
        if status := run.main(["default", *FLAGS, *flags, "--out", str(folder / name), "--resume"]):
            return status
    return compare.main([*(str(folder / name) for name in runs), "--format", "markdown"])


if __name__ == "__main__":
    sys.exit(main())
