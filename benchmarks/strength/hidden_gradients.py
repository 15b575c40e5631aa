"""Attacks an undefended digit CNN behind each defence that only hides gradients.

The suites are told nothing of the defence, while straight-through PGD is written for it.
"""

import argparse
from pathlib import Path

from benchmarks.manual.tables import hidden_gradients
from benchmarks.measurements import Results, image_count, suite_versions
from tests.gradient_masking import (
    DEFENCES,
    THREAT,
    left_by_straight_through_pgd,
    left_by_suite,
    undefended,
)
from tests.reference_models import first_test_images

SUITES = ("quick", "standard")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=image_count, default=30, help="test images")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--results", type=Path, metavar="JSON", help="keeps and resumes the counts")
    arguments = parser.parse_args()
    data = first_test_images("mnist-sample", arguments.examples)
    settings = {"examples": len(data[1]), "radii": THREAT.radii, "suites": suite_versions(*SUITES)}
    results, network = Results(arguments.results, settings), undefended()
    for name, defence in DEFENCES.items():
        problem = network, defence, data, THREAT
        for suite in arguments.suites:
            results.get(f"{name}/{suite}", left_by_suite, suite, *problem)
        results.get(f"{name}/straight-through PGD", left_by_straight_through_pgd, *problem)
    print(hidden_gradients(results.known), end="")


if __name__ == "__main__":
    main()
