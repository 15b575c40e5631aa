"""Measures the evaluator's strength against AutoAttack. It exits with 1 if it is weaker."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras
import numpy as np

from benchmarks.manual.markdown import markdown_table
from benchmarks.measurements import Results, image_count, suite_versions
from tests import reference_models as models
from tests.linear import linear_problem

Data = tuple[np.ndarray, np.ndarray]

PARTS = ("suite", "gated", "attacks", "linear")
# The shares of `gated_lenet`'s images that hand-written attacks on its gates leave.
GATED_LIMITS = {"l1": 0.30, "l2": 0.31, "linf": 0.02}
SEEDS = 3


class Row(NamedTuple):
    """Counts of the images that are left. Fewer is stronger."""

    check: str
    examples: int
    ours: float
    reference: float | None
    limit: float | None

    @property
    def is_missed(self) -> bool:
        return self.limit is not None and self.ours > self.limit


def left_by_standard(model: keras.Model, data: Data, norm: str, radius: float) -> dict[str, Any]:
    report = gbn.evaluate(model, *data, gbn.ThreatModel(**{norm: radius}))
    return {"examples": len(data[1]), "radius": radius, "robust": int(report.survives[norm].sum())}


def left_by_attack(model: keras.Model, data: Data, attack: gbn.attacks.Attack) -> int:
    return int((np.argmax(model(attack(model, *data)), 1) == data[1]).sum())


def left_by_autoattack(model: keras.Model, data: Data, *settings: Any) -> int:
    from tests.reference_autoattack import robust_to_autoattack, torch_port

    return int(robust_to_autoattack(torch_port(model), *data, *settings).sum())


def autoattack_parts(norm: str, radius: float, seed: int) -> dict[str, gbn.attacks.Attack]:
    """Our attacks with the settings, and by the names, that `pyautoattack` has."""
    restarts, targets = (5, 5) if norm == "l1" else (1, 9)
    return {
        "apgd-ce": gbn.attacks.APGD(norm, radius, restarts=restarts, seed=seed),
        "apgd-t": gbn.attacks.TargetedAPGD(norm, radius, targets=targets, seed=seed),
        "fab-t": gbn.attacks.FAB(norm, radius, seed=seed),
        "square": gbn.attacks.Square(norm, radius, seed=seed),
    }


class Benchmark:
    """Has a method for each of `PARTS`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.folder, self.cifar10 = arguments.reference, arguments.cifar10
        self.most_examples = arguments.examples
        settings = {"examples": arguments.examples, "suites": suite_versions("standard")}
        self.results = Results(arguments.results, settings)

    def data(self, count: int, source: str = "mnist-sample") -> Data:
        return models.first_test_images(source, min(count, self.most_examples or count))

    def plain_model(self) -> tuple[str, keras.Model]:
        if self.folder:
            return "mnist_convex", models.reference_model(self.folder, "mnist_convex")
        keras.utils.set_random_seed(0)
        threat = gbn.ThreatModel(linf=0.1)
        return "plain", models.briefly_trained(models.small_cnn((28, 28, 1)), threat, "pgd")

    def standard(self, name: str, model: keras.Model, data: Data, norm: str, radius: float) -> int:
        key = f"standard/{name}/{norm}"
        return int(self.results.get(key, left_by_standard, model, data, norm, radius)["robust"])

    def against_autoattack(
        self, name: str, model: keras.Model, data: Data, ball: tuple[str, float], known: int | None
    ) -> Row:
        """`known` is AutoAttack's count, where the folder of reference models has it."""
        ours = self.standard(name, model, data, *ball)
        reference = self.results.get(
            f"autoattack/{name}/{ball[0]}",
            lambda: left_by_autoattack(model, data, *ball) if known is None else known,
        )
        limit = reference + (1 if self.folder else 2)
        return Row(f"{name} {ball[0]} {ball[1]:.3g}", len(data[1]), ours, reference, limit)

    def suite(self) -> Iterator[Row]:
        """All of `standard` against all of AutoAttack."""
        if not self.folder:
            name, model = self.plain_model()
            for ball in models.CONVEX_THREAT.radii.items():
                yield self.against_autoattack(name, model, self.data(200), ball, None)
            return
        for case in json.loads((self.folder / "autoattack.json").read_text()):
            name, ball = Path(case["model"]).stem, (case["norm"], case["radius"])
            source = self.cifar10 if name.startswith("cifar10") else "mnist-sample"
            if source is None:
                print(f"Skipping {name} {case['norm']}: it needs --cifar10.", file=sys.stderr)
                continue
            model = models.reference_model(self.folder, name)
            data = self.data(case["examples"], source)
            known = case["robust"] if len(data[1]) == case["examples"] else None
            yield self.against_autoattack(name, model, data, ball, known)

    def gated(self) -> Iterator[Row]:
        """A gated model, which has no port for AutoAttack to run on."""
        if self.folder:
            name, model = "gated_lenet", models.reference_model(self.folder, "gated_lenet")
        else:
            keras.utils.set_random_seed(0)
            lenet = gbn.models.lenet((28, 28, 1), 10)
            name, model = "gated", models.briefly_trained(lenet, models.PAPER_THREAT, "gbn")
        data = self.data(300)
        for norm, radius in models.PAPER_THREAT.radii.items():
            ours, count = self.standard(name, model, data, norm, radius), len(data[1])
            limit = round(GATED_LIMITS[norm] * count) if self.folder else None
            yield Row(f"{name} {norm} {radius:g}", count, ours, None, limit)

    def attacks(self) -> Iterator[Row]:
        """Each of AutoAttack's four attacks alone, since an ensemble can hide a broken one."""
        (name, model), data, get = self.plain_model(), self.data(200), self.results.get
        for norm, radius in models.CONVEX_THREAT.radii.items():
            for part in autoattack_parts(norm, radius, 0):
                counts = []
                # With one restart, FAB uses no random numbers on either side.
                for seed in range(1 if part == "fab-t" else SEEDS):
                    key, settings = f"{name}/{norm}/{part}/{seed}", (norm, radius, seed)
                    attack = autoattack_parts(*settings)[part]
                    ours = get(f"ours/{key}", left_by_attack, model, data, attack)
                    other = get(
                        f"reference/{key}", left_by_autoattack, model, data, *settings, part
                    )
                    counts.append((ours, other))
                ours, other = map(statistics.fmean, zip(*counts, strict=True))
                check, count = f"{name} {norm} {radius:g}, {part} alone", len(data[1])
                yield Row(check, count, ours, other, other + 0.02 * count)

    def linear(self, count: int = 16) -> Iterator[Row]:
        """A linear model, with every image at a known distance from the boundary."""
        for norm in models.PAPER_THREAT.norms:
            model, data, distance = linear_problem(norm, count)
            inside, outside = (
                self.standard(f"linear at {share}", model, data, norm, share * distance)
                for share in (0.999, 1.001)
            )
            yield Row(f"linear {norm}, 0.1% inside: broken", count, count - inside, 0, 0)
            yield Row(f"linear {norm}, 0.1% outside", count, outside, 0, 0)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "reference", nargs="?", type=Path, help="the reference models; without it, two are trained"
    )
    parser.add_argument("--cifar10", metavar="NPZ", help="CIFAR-10 in its original order")
    parser.add_argument("--examples", type=image_count, help="the most images in a row")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--results", type=Path, metavar="JSON", help="keeps and resumes the counts")
    arguments = parser.parse_args(argv)
    benchmark = Benchmark(arguments)
    rows = [row for part in arguments.only for row in getattr(benchmark, part)()]
    cells = [
        [
            row.check,
            *("" if count is None else f"{count:.4g}" for count in row[1:]),
            "MISSED" if row.is_missed else "",
        ]
        for row in rows
    ]
    print(markdown_table(["Images left", "Of", "Ours", "Reference", "Limit", ""], cells), end="")
    return int(any(row.is_missed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
