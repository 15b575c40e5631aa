"""Attacks the validation images of finished runs with `standard`, and prints their table.

    python -m benchmarks.methods.validated RUN...

It may choose between the runs, since it attacks no test image. Each needs a method of its own.
Repeat the command to go on: each run keeps the finished attacks in RUN/validated.
"""

import argparse
from pathlib import Path

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)

from benchmarks.manual.comparison_table import comparison_table
from benchmarks.measurements import Results, suite_versions
from benchmarks.methods.attack import attacked
from training.cluster import Cluster
from training.data import digest
from training.run_data import data_of, held_out
from training.runs.assembly import keras_model
from training.runs.folder import stored_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--results", type=Path, default=Path("runs/validated.json"))
    arguments = parser.parse_args()
    recipes = {folder: stored_recipe(folder) for folder in arguments.runs}
    if len({each.method for each in recipes.values()}) < len(recipes):
        parser.error("Two of the runs have the same method.")
    suites = suite_versions("standard")
    for folder, recipe in recipes.items():
        _, held = held_out(data_of(recipe, keras_model(folder), Cluster()), recipe)
        images, labels = held.images(slice(None)), held.labels
        # The table pairs the images, so the results refuse a run that held out others.
        settings = {"images": digest(held), "radii": recipe.radii, "suites": suites}
        results = Results(arguments.results, settings)
        threat = gbn.ThreatModel(**recipe.radii)
        name = f"{recipe.method}/{recipe.seed}"
        model, record = folder / "model.keras", folder / "validated"
        results.get(name, attacked, model, images, labels, threat, record)
    print(comparison_table(results.known), end="")


if __name__ == "__main__":
    main()
