"""Measures the evaluator's strength against AutoAttack. It exits with 1 on a miss."""

import argparse
import dataclasses
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from tabulate import tabulate

import gbn_keras as gbn
from benchmarks import models
from benchmarks.measurements import Results
from gbn_keras.evaluation.suites import autoattack
from tests.linear import linear_problem

CONVEX_RADII = {"linf": 0.15, "l2": 1.0, "l1": 4.0}
GATED_LIMITS = {"l1": 0.30, "l2": 0.31, "linf": 0.02}
SEEDS = 3


class Row(NamedTuple):
    """Images left standing. Fewer is stronger."""

    check: str
    examples: int
    ours: float
    reference: float | None
    limit: float | None


def standard_result(classifier: keras.Model, data: Any, norm: str, radius: float) -> dict[str, Any]:
    report = gbn.evaluate(classifier, data[0], data[1], gbn.ThreatModel(**{norm: radius}))
    return {
        "standing": int(report.survives[norm].sum()),
        "added": {row.name: row.added for row in report.attacks},
        "warnings": [warning.partition(":")[0] for warning in report.warnings],
    }


def our_count(classifier: keras.Model, data: Any, attack: gbn.attacks.Attack, seed: int) -> int:
    found = dataclasses.replace(attack, seed=seed)(classifier, *data)
    return int((np.argmax(classifier(found), 1) == data[1]).sum())


def peer_count(classifier: keras.Model, data: Any, *settings: Any) -> int:
    from benchmarks.autoattack_peer import survivors
    from benchmarks.torch_twin import torch_twin

    return int(survivors(torch_twin(classifier), data[0], data[1], *settings).sum())


def single_attacks(
    name: str, classifier: keras.Model, data: Any, results: Results
) -> Iterator[Row]:
    """Each of AutoAttack's four alone, since an ensemble can hide a broken one."""
    for norm, radius in CONVEX_RADII.items():
        for stage in autoattack(norm, radius):
            ours, peer = [], []
            # With one restart FAB draws nothing at random, on either side.
            for seed in range(1 if stage.name == "fab-t" else SEEDS):
                key = f"{name}/{norm}/{stage.name}/{seed}"
                ours.append(
                    results.get(f"ours/{key}", our_count, classifier, data, *stage.attacks, seed)
                )
                peer.append(
                    results.get(
                        f"peer/{key}", peer_count, classifier, data, norm, radius, seed, stage.name
                    )
                )
            count, reference = len(data[1]), statistics.fmean(peer)
            check = f"{name} {norm} {radius:g}, {stage.name} alone"
            yield Row(check, count, statistics.fmean(ours), reference, reference + 0.02 * count)


def gated(
    name: str, classifier: keras.Model, count: int, results: Results, limits: dict[str, float]
) -> Iterator[Row]:
    data = models.test_images("mnist-sample", count)
    for norm, radius in models.PAPER_THREAT.radii.items():
        result = results.get(
            f"standard/{name}/{norm}", standard_result, classifier, data, norm, radius
        )
        limit = round(limits[norm] * count) if limits else None
        yield Row(f"{name} {norm} {radius:g}", count, result["standing"], None, limit)


def with_reference(folder: Path, cifar10: str | None, results: Results) -> Iterator[Row]:
    convex = models.reference_model(folder, "mnist_convex")
    yield from gated(
        "gated_lenet", models.reference_model(folder, "gated_lenet"), 300, results, GATED_LIMITS
    )
    yield from single_attacks(
        "mnist_convex", convex, models.test_images("mnist-sample", 200), results
    )
    for row in json.loads((folder / "autoattack.json").read_text()):
        name, norm, radius = Path(row["model"]).stem, row["norm"], row["radius"]
        source = cifar10 if name.startswith("cifar10") else "mnist-sample"
        if source is None:
            print(f"Skipping {name} {norm}: it needs --cifar10.", file=sys.stderr)
            continue
        classifier, data = (
            models.reference_model(folder, name),
            models.test_images(source, row["examples"]),
        )
        result = results.get(
            f"standard/{name}/{norm}", standard_result, classifier, data, norm, radius
        )
        results.get(f"autoattack/{name}/{norm}", dict, row)
        check = f"{name} {norm} {radius:.3g}"
        yield Row(check, row["examples"], result["standing"], row["robust"], row["robust"] + 1)


def self_trained(count: int, results: Results) -> Iterator[Row]:
    keras.utils.set_random_seed(0)
    plain = models.briefly_trained(models.small_cnn((28, 28, 1)), gbn.ThreatModel(linf=0.1), "pgd")
    data = models.test_images("mnist-sample", count)
    for norm, radius in CONVEX_RADII.items():
        ours = results.get(f"standard/plain/{norm}", standard_result, plain, data, norm, radius)
        peer = results.get(f"peer/plain/{norm}", peer_count, plain, data, norm, radius)
        yield Row(f"plain {norm} {radius:g}", count, ours["standing"], peer, peer + 2)
    yield from single_attacks("plain", plain, data, results)
    lenet = models.briefly_trained(gbn.models.lenet((28, 28, 1), 10), models.PAPER_THREAT, "gbn")
    yield from gated("gated", lenet, count, results, {})


def soundness(results: Results, count: int = 16) -> Iterator[Row]:
    """A linear model, with every image at a known distance from the boundary."""
    for norm in CONVEX_RADII:
        classifier, data, distance = linear_problem(norm, count)
        inside, outside = (
            results.get(
                f"linear/{norm}/{share}", standard_result, classifier, data, norm, share * distance
            )
            for share in (0.999, 1.001)
        )
        yield Row(f"linear {norm}, 0.1% inside: broken", count, count - inside["standing"], 0, 0)
        yield Row(f"linear {norm}, 0.1% outside", count, outside["standing"], 0, 0)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "reference", nargs="?", type=Path, help="the reference models; without it, two are trained"
    )
    parser.add_argument("--cifar10", metavar="NPZ", help="CIFAR-10 in its original order")
    parser.add_argument("--examples", type=int, default=200, help="for the trained models")
    parser.add_argument("--results", type=Path, metavar="JSON", help="keeps and resumes the counts")
    arguments = parser.parse_args(argv)
    results = Results(arguments.results)
    if arguments.reference:
        rows = list(with_reference(arguments.reference, arguments.cifar10, results))
    else:
        rows = list(self_trained(arguments.examples, results))
    rows += soundness(results)
    verdicts = [
        "" if row.limit is None else "ok" if row.ours <= row.limit else "MISSED" for row in rows
    ]
    headers = ["Images left standing", "Of", "Ours", "Reference", "Limit", ""]
    cells = [(*row, verdict) for row, verdict in zip(rows, verdicts, strict=True)]
    print(tabulate(cells, headers, "github", floatfmt=".4g"))
    return int("MISSED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
