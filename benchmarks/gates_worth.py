"""What gates add: their accuracy, and the model's union with the gates fixed. It can be resumed."""

import argparse
import functools
import json
from pathlib import Path

import keras
import numpy as np

import gbn_keras as gbn
from benchmarks.models import PAPER_THREAT, test_images
from export.loading import load_model
from gbn_keras import analysis
from gbn_keras.evaluation.suites import SUITES

PROBE_IMAGES = 30


def union(classifier: keras.Model, images: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Under `standard`. The weakest norm goes first, and the next gets only what it leaves."""
    probe = gbn.evaluate(
        classifier, images[:PROBE_IMAGES], labels[:PROBE_IMAGES], PAPER_THREAT, "quick"
    )
    clean, total = gbn.evaluate(classifier, images, labels, PAPER_THREAT, "none").clean, len(labels)
    for norm in sorted(PAPER_THREAT.norms, key=lambda norm: probe.survives[norm].sum()):
        if len(labels):
            threat = gbn.ThreatModel(**{norm: PAPER_THREAT.radii[norm]})
            stands = gbn.evaluate(classifier, images, labels, threat, "standard").survives[norm]
            images, labels = images[stands], labels[stands]
    return {"examples": total, "clean": clean, "union": len(labels) / total}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="pretrained:mnist")
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("runs/gates-worth.json"))
    arguments = parser.parse_args()
    settings = {
        "model": arguments.model,
        "examples": arguments.examples,
        "suite_version": SUITES["standard"].version,
    }
    results = {"settings": settings}
    if arguments.out.exists():
        results = json.loads(arguments.out.read_text())
    if results.get("settings") != settings:
        parser.error(f"{arguments.out} was not made with {settings}. Choose another --out.")
    classifier = load_model(arguments.model).function
    test = test_images("mnist-sample", arguments.examples)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    def gate_accuracy() -> dict[str, list[float]]:
        examples = analysis.domain_examples(classifier, *test, PAPER_THREAT)
        confusion = analysis.gate_confusion(classifier, examples).items()
        return {name: shares[:, own].tolist() for own, (name, shares) in enumerate(confusion)}

    def fixed(mixture: np.ndarray) -> dict[str, float]:
        return union(analysis.with_fixed_gates(classifier, mixture), *test)

    branches = np.eye(PAPER_THREAT.num_domains)
    mixtures = {"uniform": branches.mean(0)} | {
        f"{name}_branch": branch
        for name, branch in zip(("clean", *PAPER_THREAT.norms), branches, strict=True)
    }
    jobs = {name: functools.partial(fixed, mixture) for name, mixture in mixtures.items()}
    for name in ("gate_accuracy", *jobs):
        if name not in results:
            results[name] = jobs.get(name, gate_accuracy)()
            arguments.out.write_text(json.dumps(results, indent=1) + "\n")
        print(name, results[name])


if __name__ == "__main__":
    main()
