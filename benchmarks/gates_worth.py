"""What gates add: their accuracy, and the model's with the gates fixed. It can be resumed.

The best single branch is chosen on validation images, with short attacks.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import gbn_keras as gbn
from benchmarks.models import PAPER_THREAT
from export.loading import load_model
from gbn_keras import analysis
from training.data import hold_out, load_data

VALIDATION_IMAGES = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="pretrained:mnist")
    parser.add_argument(
        "--data", default="mnist", help="what the model was trained on, with seed 0"
    )
    parser.add_argument("--suite", default="standard")
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("runs/gates-worth.json"))
    arguments = parser.parse_args()
    classifier, data = load_model(arguments.model).function, load_data(arguments.data)
    test, validation = (
        (split.images(slice(None)), split.labels)
        for split in (
            data.test.take(slice(arguments.examples)),
            hold_out(data.train, VALIDATION_IMAGES, seed=0)[1],
        )
    )
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    branches = np.eye(PAPER_THREAT.num_domains)

    def gate_accuracy() -> dict[str, list[float]]:
        examples = analysis.domain_examples(classifier, *test, PAPER_THREAT)
        confusion = analysis.gate_confusion(classifier, examples).items()
        return {name: shares[:, own].tolist() for own, (name, shares) in enumerate(confusion)}

    def branch_unions() -> list[float | None]:
        copies = (analysis.with_fixed_gates(classifier, branch) for branch in branches)
        return [gbn.evaluate(copy, *validation, PAPER_THREAT, "pgd").union for copy in copies]

    def report(mixture: np.ndarray) -> dict[str, object]:
        copy = analysis.with_fixed_gates(classifier, mixture)
        return gbn.evaluate(copy, *test, PAPER_THREAT, arguments.suite).to_dict()

    for name, work in {
        "gate_accuracy": gate_accuracy,
        "validation_union_by_branch": branch_unions,
        "uniform": lambda: report(branches.mean(0)),
        "best_branch": lambda: report(branches[np.argmax(results["validation_union_by_branch"])]),
    }.items():
        if name not in results:
            results[name] = work()
            arguments.out.write_text(json.dumps(results, indent=1) + "\n")
        print(name, results[name]["union"] if "union" in results[name] else results[name])


if __name__ == "__main__":
    main()
