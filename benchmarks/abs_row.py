"""Table 1's row for analysis by synthesis: short attacks, since one prediction is dear."""

import argparse
from pathlib import Path

import numpy as np

import gbn_keras as gbn
from benchmarks.measurements import Results
from benchmarks.models import PAPER_THREAT, test_images
from export.loading import load_model

PGD_STEPS, APGD_STEPS = 20, 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="from gbn-train --method abs")
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--results", type=Path, metavar="JSON", help="keeps and resumes them")
    arguments = parser.parse_args()
    classifier, results = load_model(arguments.model).function, Results(arguments.results)
    images, labels = test_images("mnist-sample", arguments.examples)

    def right(points: np.ndarray, rows: list[int]) -> list[int]:
        answers = np.argmax(classifier(points), axis=1)
        return [row for row, answer in zip(rows, answers, strict=True) if answer == labels[row]]

    def survivors(attack: gbn.attacks.Attack, rows: list[int]) -> list[int]:
        return rows and right(attack(classifier, images[rows], labels[rows]), rows)

    if results.get("examples", len, labels) != len(labels):
        parser.error(f"{arguments.results} is of other --examples. Choose another.")
    clean = results.get("clean", right, images, list(range(len(labels))))
    for norm, radius in PAPER_THREAT.radii.items():
        pgd = gbn.attacks.PGD(norm, radius, steps=PGD_STEPS, random_start=False, early_stop=True)
        apgd = gbn.attacks.APGD(norm, radius, steps=APGD_STEPS)
        left = results.get(f"{norm}/pgd", survivors, pgd, clean)
        left = results.get(f"{norm}/apgd", survivors, apgd, left)
        print(f"{norm} {radius:g}: {len(left)} of {len(labels)} images stand")


if __name__ == "__main__":
    main()
