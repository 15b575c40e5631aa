"""Trains a classifier against l1, l2 and linf attacks, exports it, and evaluates it."""

import argparse
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gbn_cli.arguments import (
    add_evaluation_flags,
    add_import_argument,
    add_preprocessing_flags,
    import_modules,
)
from gbn_cli.commands import Failure, Parser, run_command
from gbn_core.errors import InputError, require_choice
from gbn_core.names import (
    ARCHITECTURES,
    BACKBONES,
    GATE_LAYOUTS,
    METHODS,
    NORMS,
    PRECISIONS,
    STEM_STRIDES,
)
from training import folders
from training.cluster import Cluster
from training.recipes import (
    Recipe,
    from_toml,
    overridden,
    packaged_names,
    sweep_runs,
    to_toml,
)
from training.recipes.schema import is_architecture
from training.runs.folder import (
    claimed,
    has_run,
    recipe_for,
    refuse_if_taken,
    remaining,
    store_recipe,
)

if TYPE_CHECKING:
    from training.data import Data

SWEEP_EXAMPLES = 100
TERMS_OF_A_REPORT = ("data", "image_size", *NORMS, "suite", "examples")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-train", __doc__)
    parser.add_argument(
        "recipe",
        nargs="?",
        metavar="RECIPE",
        help=f"a TOML file, or one of {', '.join(packaged_names())}; flags override it. "
        "What neither says is chosen from the data",
    )
    parser.add_argument(
        "--model",
        metavar="M",
        help=f"{', '.join(BACKBONES + ARCHITECTURES)}; or to fine-tune: a .keras or .h5 file, "
        "run or pretrained:NAME",
    )
    parser.add_argument(
        "--weights",
        metavar="W",
        help=f"what {' or '.join(BACKBONES)} starts from: imagenet, tiny-imagenet, a .safetensors "
        "file or none",
    )
    parser.add_argument("--stages", type=int, metavar="N", help="keep N of a backbone's 4 stages")
    parser.add_argument(
        "--stem-stride", type=int, choices=STEM_STRIDES, help="a backbone's; 2 suits small images"
    )
    parser.add_argument("--method", metavar="M", help=", ".join(("auto", *METHODS)))
    parser.add_argument(
        "--robustness",
        type=float,
        metavar="X",
        help="train at X times the radii; below 1 favours clean accuracy",
    )
    parser.add_argument("--minutes", type=float, metavar="N", help="fit the whole run into these")
    parser.add_argument("--epochs", type=int, metavar="N", help="passes over the training images")
    parser.add_argument("--train-examples", type=int, metavar="N", help="train on a sample of N")
    parser.add_argument(
        "--train-norms", nargs="+", choices=NORMS, help="train on these; evaluation uses all"
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="images in a training step")
    parser.add_argument("--optimizer", choices=("adam", "muon", "sgd"))
    parser.add_argument("--learning-rate", type=float, metavar="R", help="at its peak")
    parser.add_argument("--weight-decay", type=float, metavar="R")
    parser.add_argument("--schedule", metavar="S", help="of the learning rate, such as one-cycle")
    parser.add_argument("--gates", metavar="G", help=", ".join(GATE_LAYOUTS))
    parser.add_argument(
        "--gated-layers", type=int, nargs="+", metavar="I", help="normalization layers, from 0"
    )
    parser.add_argument("--crop", type=int, metavar="N", help="shift images by up to N pixels")
    parser.add_argument(
        "--erase", type=float, metavar="SHARE", help="black out a rectangle in this share of images"
    )
    parser.add_argument(
        "--flip", action=argparse.BooleanOptionalAction, help="mirror images at random"
    )
    parser.add_argument(
        "--balance", action=argparse.BooleanOptionalAction, help="draw all classes equally often"
    )
    parser.add_argument("--precision", choices=PRECISIONS, help="auto picks the fastest")
    add_evaluation_flags(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="by default a new folder in runs/")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out")
    add_import_argument(parser)
    add_preprocessing_flags(parser)
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> None:
    if arguments.resume and arguments.out is None:
        raise InputError("--resume needs the run's folder. Add --out DIR.")
    folder = arguments.out or Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    flags = {key: getattr(arguments, key, None) for key in Recipe.model_fields}
    cluster, began = Cluster(), time.monotonic()

    def choose() -> Recipe | None:
        if arguments.resume and not folders.contents(folder):
            if not arguments.recipe and all(value is None for value in flags.values()):
                raise InputError(
                    f"There is no run in {folder} to resume. Check the path, or repeat "
                    "the run's recipe and flags."
                )
            cluster.say(f"There is no run in {folder} yet; starting it.")
        return recipe_for(folder, arguments.recipe, flags)

    with _agreed(folder, cluster, arguments.resume, choose, arguments.imports) as (recipe, data):
        if recipe and recipe.sweep:
            _sweep(recipe, folder, cluster, arguments.imports)
        elif recipe:
            _train(recipe, folder, cluster, arguments.imports, began, data)


@contextlib.contextmanager
def _agreed(
    folder: Path,
    cluster: Cluster,
    resume: bool,
    choose: Callable[[], Recipe | None],
    imports: list[str],
) -> Iterator[tuple[Recipe | None, "Data | None"]]:
    """Holds the folder, and gives every machine the chief's recipe: None if the run is finished.

    The chief also gets the data, if it read that to complete the recipe.
    """
    with contextlib.ExitStack() as stack:
        recipe = data = None
        try:
            if cluster.is_chief:
                refuse_if_taken(folder, resume)
                stack.enter_context(folders.locked(folder))
                refuse_if_taken(folder, resume)
                if (recipe := choose()) and recipe.is_open and not recipe.sweep:
                    from training.choices import completed

                    recipe, data = completed(recipe, cluster, imports)
                if recipe:
                    stack.enter_context(claimed(folder, recipe))
        except InputError:
            cluster.from_chief(b"refused")
            raise
        # The other machines follow the chief's recipe, and never touch the folder.
        order = cluster.from_chief(to_toml(recipe).encode() if recipe else b"")
        if order == b"refused":
            raise Failure("The chief refused the command; see its message.", status=2)
        if not order:
            cluster.say(f"The run in {folder} is finished. Give more --epochs to go on.")
        yield from_toml(order.decode(), "the recipe") if order else None, data


def _sweep(recipe: Recipe, folder: Path, cluster: Cluster, imports: list[str]) -> None:
    runs = sweep_runs(recipe, [path.name for path in folders.contents(folder)])
    import_modules(imports)
    from training.runs.assembly import make_method

    for each in runs.values():
        if not each.is_open:
            make_method(each)
        elif each.method != "auto":
            require_choice("method", each.method, METHODS)
    if cluster.is_chief:
        store_recipe(folder, recipe)
    for number, (name, wanted) in enumerate(runs.items(), 1):
        cluster.say(f"Run {number}/{len(runs)}: {name}")
        # Runs can be compared only on the same test images, so no budget may cut those.
        if "examples" not in wanted.stated() and not has_run(folder / name):
            wanted = overridden(wanted, {"examples": SWEEP_EXAMPLES})
        choose = functools.partial(remaining, folder / name, wanted)
        try:
            with _agreed(folder / name, cluster, True, choose, imports) as (pending, data):
                if pending:
                    _train(pending, folder / name, cluster, imports, time.monotonic(), data)
        except Failure as error:
            message = str(error).replace(f"--out {folder / name} ", f"--out {folder} ")
            raise Failure(message, error.status) from error
    can_compare = (recipe.sweep or {}).keys().isdisjoint(TERMS_OF_A_REPORT)
    advice = f"See it with: gbn-compare {folder}" if can_compare else f"Its runs are in {folder}."
    cluster.say(f"The sweep is finished. {advice}")


def _train(
    recipe: Recipe,
    folder: Path,
    cluster: Cluster,
    imports: list[str],
    began: float,
    data: "Data | None",
) -> None:
    from training.run_data import data_of

    # Where it can, bad data is refused before TensorFlow takes its seconds to load.
    if data is None and is_architecture(recipe.model):
        data = data_of(recipe, None, cluster)
    import_modules(imports)
    from training.runs.pipeline import run_pipeline

    with cluster.reporting_failures():
        run_pipeline(recipe, folder, cluster, data, began)


if __name__ == "__main__":
    sys.exit(main())
