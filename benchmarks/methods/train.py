"""Trains every method on MNIST: one architecture, one budget of passes, and equal tuning.

Repeat the command to go on. The folder --weights keeps the finished trials and models, so another
machine can continue. `benchmarks.methods.attack` then attacks the models in it.
On several cores, give each a process with its own --only, and then run one without.
"""

import argparse
import itertools
import math
import shutil
from pathlib import Path
from typing import Any
from unittest import mock

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras

from benchmarks.measurements import Results
from gbn_core.destination import staged
from tests.passes import passes_per_image
from tests.reference_models import PAPER_THREAT
from training import run
from training.data import hold_out, load_data
from training.recipes import Recipe, to_toml
from training.runs import pipeline
from training.runs.assembly import make_method

Keys = dict[str, Any]

VALIDATION_IMAGES, LEADERS, SEEDS = 300, 3, 3
TRIAL_SHARE, RATES = 0.25, (0.003, 0.01)
# In ten steps of the default size, PGD is weak in l1.
LONG_STEPS = {"l1": 4.0, "l2": 0.4, "linf": 0.05}
ATTACKS: list[Keys] = [
    {"attack": "pgd", "step_sizes": LONG_STEPS},
    {"attack": "apgd"},
    {"attack": "hardened", "random_start": True},
]
# A method whose attack is its definition has as many trials, of that attack's strength.
REACHES: list[Keys] = [
    {"method_options": {"reach": each, "l1_steps": 1, "highest_spike": 0.5}}
    for each in (0.75, 1.0, 1.5)
]
OWN_ATTACKS: dict[str, list[Keys]] = {
    "vanilla": [{"batch_size": each} for each in (32, 64, 128)],
    "msd": [
        {"steps": steps, "method_options": {"keep_highest": True}, "step_sizes": sizes}
        for steps, sizes in (
            (20, LONG_STEPS),
            (50, {"l1": 1.6, "l2": 0.2, "linf": 0.02}),
            (100, {"l1": 0.8, "l2": 0.1, "linf": 0.01}),
        )
    ],
    "pat": [{"method_options": {"bound": each}} for each in (0.25, 0.5, 1.0)],
    "fast": REACHES,
    "gbn-fast": REACHES,
}
BASELINE = "hardened-bn"
# With these two off, `gbn-hardened` trains on the trial's attack as the other methods do.
AS_TOLD = {"method_options": {"shrink": False, "quiet": False}}
METHODS: dict[str, Keys] = {
    **{name: {"method": name} for name in ("vanilla", "pat", "avg", "max", "msd", "mn", "mbn")},
    **{f"pgd-{norm}": {"method": "pgd", "train_norms": [norm]} for norm in PAPER_THREAT.norms},
    "trades": {"method": "trades", "train_norms": ["linf"]},
    **{name: {"method": name} for name in ("gbn", "eat", "gbn-fast", "fast")},
    # The blend halves each epoch's change, and a trial's one epoch is all that it has learned.
    "ramp": {"method": "ramp", "method_options": {"projection": False}},
    **{name: {"method": name, **AS_TOLD} for name in ("gbn-hardened", BASELINE)},
}


@keras.saving.register_keras_serializable("benchmarks")
class HardenedBN(gbn.methods.HardenedGBN):
    """The attacks and loss of `gbn-hardened` with plain BN, to show what the gates add."""

    normalization = "bn"


def trials_of(name: str) -> list[Keys]:
    options = itertools.product(OWN_ATTACKS.get(name, ATTACKS), RATES)
    return [{**METHODS[name], **attack, "learning_rate": rate} for attack, rate in options]


def recipe_for(keys: Keys, passes: float, available: int) -> Recipe:
    """The fewest whole epochs that spend the passes, on as many images as they then allow."""
    recipe = Recipe.model_validate(keys)
    threat = gbn.ThreatModel(**recipe.training_radii)
    images = passes / passes_per_image(make_method(recipe), threat)
    epochs = math.ceil(images / available)
    lengths = {"epochs": epochs, "train_examples": int(images / epochs), "validate_every": epochs}
    shared = {"warmup_epochs": epochs / 5, "schedule": "one-cycle", "suite": "none", "examples": 1}
    return Recipe.model_validate(
        keys | lengths | shared | {"validation_examples": VALIDATION_IMAGES}
    )


class Comparison:
    def __init__(self, arguments: argparse.Namespace) -> None:
        data = load_data(arguments.data)
        self.arguments, self.available = arguments, len(data.train) - VALIDATION_IMAGES
        settings = {
            "model": arguments.model,
            "passes": arguments.passes,
            "training_images": self.available,
        }
        self.results = Results(arguments.weights / "tuning.json", settings)
        # Settings and leaders are chosen on runs of seed 0, which did not train on these.
        self.validation = hold_out(data.train, VALIDATION_IMAGES, seed=0)[1]

    def trained(self, label: str, keys: Keys, share: float) -> Path:
        arguments = self.arguments
        keys = keys | {"model": arguments.model}
        recipe, folder = arguments.out / f"{label}.toml", arguments.out / label
        recipe.write_text(to_toml(recipe_for(keys, share * arguments.passes, self.available)))
        flags = ["--data", arguments.data, "--out", str(folder), "--resume"]
        with mock.patch.dict(pipeline.EXPORTS, clear=True):  # Nothing would read them.
            if status := run.main([str(recipe), *flags]):
                raise SystemExit(status)
        return folder / "model.keras"

    def validation_union(self, file: Path) -> float:
        model = keras.saving.load_model(file, compile=False)
        images, labels = self.validation.images(slice(None)), self.validation.labels
        report = gbn.evaluate(model, images, labels, PAPER_THREAT, "quick")
        return float(report.union or 0)

    def tuned(self, name: str) -> Keys:
        def trial(number: int, keys: Keys) -> dict[str, Any]:
            model = self.trained(f"{name}-trial-{number}", keys, TRIAL_SHARE)
            return {"keys": keys, "union": self.validation_union(model)}

        trials = enumerate(trials_of(name))
        found = [self.results.get(f"trial/{name}/{each[0]}", trial, *each) for each in trials]
        return dict(max(found, key=lambda each: each["union"])["keys"])

    def weights(self, name: str, seed: int) -> Path:
        kept = self.arguments.weights / f"{name}-{seed}.keras"
        if not kept.exists():
            model = self.trained(kept.stem, self.tuned(name) | {"seed": seed}, 1)
            with staged(kept) as draft:
                shutil.copyfile(model, draft)
        return kept

    def carry_out(self, names: list[str]) -> None:
        unions = {}
        for name in names:
            model = self.weights(name, 0)
            unions[name] = self.results.get(f"validation/{name}", self.validation_union, model)
        is_whole = unions.keys() == METHODS.keys()
        leaders = sorted(unions, key=lambda name: -unions[name])[:LEADERS] if is_whole else []
        for name, seed in itertools.product(leaders, range(1, SEEDS)):
            self.weights(name, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist", help="all of MNIST, in any form of --data")
    parser.add_argument("--model", default="lenet", choices=gbn.models.ARCHITECTURES)
    parser.add_argument("--passes", type=int, default=12_000_000, help="for each model")
    parser.add_argument("--only", nargs="+", choices=METHODS, help="these, with one seed")
    parser.add_argument("--weights", type=Path, default=Path("runs/comparison/weights"))
    parser.add_argument("--out", type=Path, default=Path("runs/comparison"), help="for the runs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    gbn.methods.METHODS[BASELINE] = HardenedBN
    Comparison(arguments).carry_out(arguments.only or list(METHODS))


if __name__ == "__main__":
    main()
