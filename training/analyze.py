"""Draws the analyses that fit a run's model into RUN/analysis, with one page that shows them."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from gbn_cli.arguments import add_import_argument, import_modules
from gbn_cli.commands import Parser, run_command
from gbn_cli.loading import load_model
from gbn_core.destination import replacing, write_text
from gbn_core.errors import InputError
from gbn_core.locating import locate_model
from training import folders
from training.recipes import Recipe, overridden, read_recipe

FEWEST_EXAMPLES = 4
DOTS_PER_INCH = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-analyze", __doc__)
    parser.add_argument("run", metavar="RUN", type=Path, help="the folder of a finished run")
    parser.add_argument("--data", metavar="D", help="by default the run's")
    parser.add_argument(
        "--examples", type=int, default=100, metavar="N", help="use N test images (100)"
    )
    add_import_argument(parser)
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> None:
    run = arguments.run
    if not (run / "config.toml").is_file():
        raise InputError(f"{run} has no config.toml. Give a folder that gbn-train wrote.")
    locate_model(run)
    flags = {"data": arguments.data, "examples": arguments.examples}
    recipe = overridden(read_recipe(run / "config.toml"), flags)
    import_modules(arguments.imports)
    with folders.locked(run / "analysis"):
        _analyze(run, recipe)


def _analyze(run: Path, recipe: Recipe) -> None:
    import gbn_keras as gbn
    from training.analysis.sections import Subject, sections
    from training.data.selection import attack_order
    from training.model_data import data_for
    from training.reporting.page import template

    model, folder = load_model(run), run / "analysis"
    order = attack_order(data_for(recipe.data, None, model, need_train=False).test)
    test = order.first(recipe.examples)
    if len(test) < FEWEST_EXAMPLES:
        raise InputError(f"The analyses need {FEWEST_EXAMPLES} test images; got {len(test)}.")
    subject = Subject(
        model.function,
        test.images(slice(None)),
        test.labels,
        gbn.ThreatModel(**recipe.radii),
        tuple(recipe.training_radii),
    )
    # All are drawn before any is written, so that a kill leaves an earlier page as it was.
    figures, chosen = {}, list(sections(subject))
    for number, section in enumerate(chosen, 1):
        print(f"{number}/{len(chosen)} {section.title}", flush=True)
        figures[section.name] = section.draw()
    for name, figure in figures.items():
        with replacing(folder / f"{name}.png") as stream:
            figure.savefig(stream, format="png", dpi=DOTS_PER_INCH)
    page = template("analysis.html").render(
        run=run,
        data=recipe.data,
        examples=len(test),
        note=order.note(len(test)),
        radii=recipe.radii,
        sections=chosen,
    )
    write_text(folder / "index.html", page)
    print(f"Open {folder / 'index.html'}")


if __name__ == "__main__":
    sys.exit(main())
