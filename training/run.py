"""Trains a classifier against l1, l2 and linf attacks, exports it, and evaluates it."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from export.commands import Failure, Parser, UsageError, run_command
from export.loading import add_import_argument, import_modules
from training import folders
from training.arguments import add_evaluation_flags
from training.cluster import Cluster
from training.recipes import Recipe, from_toml, packaged_names, to_toml
from training.recipes.schema import ARCHITECTURES, NORMS, PRECISIONS
from training.runs.folder import claimed, recipe_for, refuse_if_taken


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-train", __doc__)
    parser.add_argument(
        "recipe",
        nargs="?",
        metavar="RECIPE",
        help=f"a TOML file, or one of {', '.join(packaged_names())}; flags override it",
    )
    parser.add_argument(
        "--model",
        metavar="M",
        help=f"{', '.join(ARCHITECTURES)}; or a .keras file or run to fine-tune",
    )
    parser.add_argument(
        "--method",
        metavar="M",
        help="gbn, vanilla, pgd, avg, max, msd, trades, pat, mn, mbn, eat or ramp",
    )
    parser.add_argument("--epochs", type=int, metavar="N", help="passes over the training images")
    parser.add_argument("--train-examples", type=int, metavar="N", help="train on a sample of N")
    parser.add_argument(
        "--train-norms", nargs="+", choices=NORMS, help="train on these; evaluation uses all"
    )
    parser.add_argument("--precision", choices=PRECISIONS, help="auto picks the fastest")
    add_evaluation_flags(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="by default a new folder in runs/")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out")
    add_import_argument(parser)
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> None:
    if arguments.resume and arguments.out is None:
        raise UsageError("--resume needs the run's folder. Add --out DIR.")
    folder = arguments.out or Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    cluster = Cluster()
    with contextlib.ExitStack() as stack:
        recipe = None
        try:
            if cluster.is_chief:
                refuse_if_taken(folder, arguments.resume)
                stack.enter_context(folders.locked(folder))
                refuse_if_taken(folder, arguments.resume)
                flags = {key: getattr(arguments, key, None) for key in Recipe.model_fields}
                if arguments.resume and not folders.contents(folder):
                    if not arguments.recipe and all(value is None for value in flags.values()):
                        raise UsageError(
                            f"There is no run in {folder} to resume. Check the path, or repeat "
                            "the run's recipe and flags."
                        )
                    cluster.say(f"There is no run in {folder} yet; starting it.")
                if recipe := recipe_for(folder, arguments.recipe, flags):
                    stack.enter_context(claimed(folder, recipe))
        except UsageError:
            cluster.from_chief(b"refused")
            raise
        # The other machines follow the chief's recipe, and never touch the folder.
        order = cluster.from_chief(to_toml(recipe).encode() if recipe else b"")
        if order == b"refused":
            raise Failure("The chief refused the command; see its message.", status=2)
        if order:
            _train(from_toml(order.decode(), "the recipe"), folder, cluster, arguments.imports)
        else:
            cluster.say(f"The run in {folder} is finished. Give more --epochs to go on.")


def _train(recipe: Recipe, folder: Path, cluster: Cluster, imports: list[str]) -> None:
    from training.model_data import data_for

    # Where it can, bad data is refused before TensorFlow takes its seconds to load.
    is_fine_tuning = Path(recipe.model).is_absolute()
    data = None if is_fine_tuning else data_for(recipe.data, recipe.image_size, None)
    import_modules(imports)
    from training.runs.pipeline import carry_out

    with cluster.reporting_failures():
        carry_out(recipe, folder, cluster, data)


if __name__ == "__main__":
    sys.exit(main())
