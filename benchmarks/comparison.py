"""Trains methods on MNIST with one architecture and one budget of passes. It can be resumed.

Those that do best on validation images, under the quick suite, are trained with more seeds.
"""

import argparse
import json
import math
from pathlib import Path

import gbn_keras as gbn
from benchmarks import plain_twin
from benchmarks.models import PAPER_THREAT
from benchmarks.passes import passes_per_image
from export.loading import load_model
from training import compare, run
from training.data import hold_out, load_data
from training.recipes import Recipe, to_toml
from training.runs.assembly import make_method

VALIDATION_IMAGES, TRAINING_IMAGES = 300, 59_700
LEADERS, SEEDS = 2, 3
# In ten steps of the default size, PGD is weak in l1.
PGD: dict[str, object] = {"step_sizes": {"l1": 4.0, "l2": 0.4, "linf": 0.05}}
SETTINGS: dict[str, dict[str, object]] = {
    "avg": PGD,
    "max": PGD,
    # Each of its steps serves only one norm.
    "msd": {**PGD, "steps": 20},
    "eat": {},
    "ramp": {},
    "mn": PGD,
    "mbn": PGD,
    "gbn": PGD,
    "gbn-hardened": {},
    plain_twin.NAME: {},
}


def recipe_for(method: str, model: str, budget: int) -> Recipe:
    """The fewest whole epochs that spend the budget, on as many images as it then allows."""
    keys = {"method": method, "model": model, **SETTINGS[method]}
    images = budget / passes_per_image(make_method(Recipe.model_validate(keys)), PAPER_THREAT)
    epochs = math.ceil(images / TRAINING_IMAGES)
    return Recipe.model_validate(
        {
            **keys,
            "data": "mnist",
            "epochs": epochs,
            "train_examples": int(images / epochs),
            "validation_examples": VALIDATION_IMAGES,
            "warmup_epochs": epochs / 5,
            "learning_rate": 0.003,
            "schedule": "one-cycle",
            "suite": "standard",
            "examples": 300,
        }
    )


def trained(method: str, seed: int, arguments: argparse.Namespace) -> Path:
    recipe, folder = arguments.out / f"{method}.toml", arguments.out / f"{method}-{seed}"
    if not recipe.exists():
        recipe.write_text(to_toml(recipe_for(method, arguments.model, arguments.passes)))
    flags = ["--data", arguments.data, "--seed", str(seed), "--out", str(folder), "--resume"]
    if not (folder / "report.json").exists() and (status := run.main([str(recipe), *flags])):
        raise SystemExit(status)
    return folder


def validation_union(folder: Path, data: str) -> float:
    """Of a run with seed 0."""
    if not (path := folder / "validation.json").exists():
        _, held = hold_out(load_data(data).train, VALIDATION_IMAGES, seed=0)
        classifier, images = load_model(folder).function, held.images(slice(None))
        report = gbn.evaluate(classifier, images, held.labels, PAPER_THREAT, "quick")
        path.write_text(json.dumps(report.to_dict()))
    return float(json.loads(path.read_text())["union"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist", help="all of MNIST, in any form of --data")
    parser.add_argument("--model", default="lenet", choices=gbn.models.ARCHITECTURES)
    parser.add_argument("--passes", type=int, default=12_000_000)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, help="these, with one seed")
    parser.add_argument("--seed", type=int, default=0, help="that seed, for --only")
    parser.add_argument("--out", type=Path, default=Path("runs/comparison"))
    arguments = parser.parse_args()
    if arguments.seed and not arguments.only:
        parser.error("--seed needs --only")
    arguments.out.mkdir(parents=True, exist_ok=True)
    gbn.methods.METHODS[plain_twin.NAME] = plain_twin.PlainTwin
    folders, unions = [], {}
    for method in arguments.only or SETTINGS:
        folders.append(trained(method, arguments.seed, arguments))
        if arguments.seed == 0:
            unions[method] = validation_union(folders[-1], arguments.data)
    leaders = [] if arguments.only else sorted(unions, key=lambda name: -unions[name])[:LEADERS]
    folders += [trained(method, seed, arguments) for method in leaders for seed in range(1, SEEDS)]
    return compare.main([*map(str, folders), "--format", "markdown"])


if __name__ == "__main__":
    raise SystemExit(main())
