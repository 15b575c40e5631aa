"""Times the suites against version 4 and AutoAttack, each in a new process, compiling included."""

import argparse
import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gbn_keras as gbn
from benchmarks import models
from benchmarks.measurements import Results
from benchmarks.strength import CONVEX_RADII
from benchmarks.tables import suite_times

DIGITS = models.PAPER_THREAT.radii
SUITES = ("standard-4", "standard", "quick")


class Subject(NamedTuple):
    model: str
    rows: slice  # of the test images
    radii: dict[str, float]


SUBJECTS = {
    "mnist_convex": Subject("mnist_convex", slice(200), CONVEX_RADII),
    "cifar10_cnn_a": Subject("cifar10_cnn_a", slice(200), {"l1": 6, "l2": 0.5, "linf": 2 / 255}),
    "mnist_trades": Subject("mnist_trades", slice(50), DIGITS),
    "gated_lenet": Subject("gated_lenet", slice(100), DIGITS),
    # The suites were shaped on the first 300.
    "pretrained-mnist-1": Subject("pretrained-mnist-1", slice(300, 400), DIGITS),
    "pretrained-cifar10": Subject(
        "pretrained-cifar10", slice(30), {"l1": 12, "l2": 0.5, "linf": 8 / 255}
    ),
}
RACES = {name: SUBJECTS[name] for name in ("mnist_convex", "cifar10_cnn_a")}
# Where compiling is most of the time.
SHORT_RACES = {name: subject._replace(rows=slice(50)) for name, subject in RACES.items()}


def measure(subject: Subject, suite: str, arguments: argparse.Namespace) -> dict[str, Any]:
    if subject.model.startswith("pretrained-"):
        classifier = gbn.models.pretrained(subject.model.removeprefix("pretrained-"))
    else:
        classifier = models.reference_model(arguments.reference, subject.model)
    source = arguments.cifar10 if classifier.input_shape[-1] == 3 else "mnist-sample"
    images, labels = (each[subject.rows] for each in models.test_images(source, subject.rows.stop))
    if suite == "autoattack":
        from benchmarks.autoattack_peer import survivors
        from benchmarks.torch_twin import torch_twin

        twin, began = torch_twin(classifier), time.perf_counter()
        alive = {n: survivors(twin, images, labels, n, r) for n, r in sorted(subject.radii.items())}
    else:
        began = time.perf_counter()
        alive = gbn.evaluate(
            classifier, images, labels, gbn.ThreatModel(**subject.radii), suite
        ).survives
    left = {norm: int(each.sum()) for norm, each in alive.items()}
    return {"seconds": round(time.perf_counter() - began, 1), "images": len(labels), "left": left}


def in_a_new_process(*given: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *given).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="the folder of reference models")
    parser.add_argument("--cifar10", required=True, metavar="NPZ")
    parser.add_argument("--results", type=Path, metavar="JSON", help="keeps and resumes the times")
    arguments = parser.parse_args()
    results = Results(arguments.results)
    for kind, subjects, suites in (
        ("suites", SUBJECTS, SUITES),
        ("peer", RACES, ("autoattack", "standard")),
        ("peer-on-few", SHORT_RACES, ("autoattack", "standard")),
    ):
        for (name, subject), suite in itertools.product(subjects.items(), suites):
            results.get(f"{kind}/{name}/{suite}", in_a_new_process, subject, suite, arguments)
        print(suite_times(results.known, kind, suites), end="\n\n")


if __name__ == "__main__":
    main()
