"""Trains the twin of `pretrained("mnist-1")`: the same recipes and budget, with plain BN.

It can be resumed. Any other flag goes to gbn-train, in both stages.
"""

import argparse
from pathlib import Path

import gbn_keras as gbn
from benchmarks.twin_method import PlainTwin
from training import run
from training.recipes import Recipe, read_recipe, to_toml

NAME = "plain-twin"
STAGES = ("pretrained-mnist-start", "pretrained-mnist")


def twin_of(stage: str) -> Recipe:
    """`--method` would drop the recipe's method_options."""
    return read_recipe(stage).model_copy(update={"method": NAME})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/plain-twin"))
    arguments, flags = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    gbn.methods.METHODS[NAME] = PlainTwin
    start: list[str] = []
    for stage in STAGES:
        recipe, folder = arguments.out / f"{stage}.toml", arguments.out / stage
        recipe.write_text(to_toml(twin_of(stage)))
        if status := run.main([str(recipe), *flags, *start, "--out", str(folder), "--resume"]):
            return status
        start = ["--model", str(folder)]
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
