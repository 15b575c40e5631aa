"""Times the suites and `pyautoattack` on the same images, and counts the images that they leave.

Each runs in a new process, so its time includes compiling.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gbn_keras as gbn
from benchmarks.manual.tables import suite_times
from benchmarks.measurements import Results, image_count, suite_versions
from tests import reference_models as models

SUITES = ("standard", "quick", "autoattack")
REFERENCE = "pyautoattack"


class Subject(NamedTuple):
    """A model's test images and radii. `pyautoattack` needs a port of the model to PyTorch."""

    rows: slice
    threat: gbn.ThreatModel
    has_port: bool = False


SUBJECTS = {
    "mnist_convex": Subject(slice(200), models.CONVEX_THREAT, has_port=True),
    "cifar10_cnn_a": Subject(slice(200), models.CNN_A_THREAT, has_port=True),
    "mnist_trades": Subject(slice(50), models.PAPER_THREAT, has_port=True),
    "gated_lenet": Subject(slice(100), models.PAPER_THREAT),
    # The suites were tuned on the first 300.
    "pretrained:mnist": Subject(slice(300, 400), models.PAPER_THREAT),
    "pretrained:cifar10": Subject(slice(30), gbn.ThreatModel(l1=12, l2=0.5, linf=8 / 255)),
}


def measure(name: str, suite: str, arguments: argparse.Namespace) -> dict[str, Any]:
    rows, threat, _ = SUBJECTS[name]
    if name.startswith("pretrained:"):
        model = gbn.models.pretrained(name.removeprefix("pretrained:"))
    else:
        model = models.reference_model(arguments.reference, name)
    source = arguments.cifar10 if "cifar10" in name else "mnist-sample"
    data = models.first_test_images(source, rows.stop)
    images, labels = (each[rows][: arguments.examples] for each in data)
    if suite == REFERENCE:
        from tests.reference_autoattack import robust_to_autoattack, torch_port

        port, began = torch_port(model), time.perf_counter()
        survives = {
            norm: robust_to_autoattack(port, images, labels, norm, radius)
            for norm, radius in threat.radii.items()
        }
    else:
        began = time.perf_counter()
        survives = gbn.evaluate(model, images, labels, threat, suite).survives
    left = {norm: int(each.sum()) for norm, each in survives.items()}
    return {"seconds": round(time.perf_counter() - began, 1), "images": len(labels), "left": left}


def in_a_new_process(*given: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *given).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="the folder of reference models")
    parser.add_argument("--cifar10", metavar="NPZ", help="CIFAR-10 in its original order")
    parser.add_argument("--examples", type=image_count, help="the most images for a model")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    everything = (REFERENCE, *SUITES)
    parser.add_argument("--suites", nargs="+", choices=everything, default=everything)
    parser.add_argument("--results", type=Path, metavar="JSON", help="keeps and resumes the times")
    arguments = parser.parse_args()
    if not arguments.cifar10 and any("cifar10" in name for name in arguments.models):
        parser.error("The CIFAR-10 models need --cifar10. Give it, or name others with --models.")
    settings = {"examples": arguments.examples, "suites": suite_versions(*SUITES)}
    results = Results(arguments.results, settings)
    for name in arguments.models:
        for suite in arguments.suites:
            if suite != REFERENCE or SUBJECTS[name].has_port:
                results.get(f"{name}/{suite}", in_a_new_process, name, suite, arguments)
    print(suite_times(results.known), end="")


if __name__ == "__main__":
    main()
