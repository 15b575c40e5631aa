"""Ranks finished runs by union accuracy. Runs that differ only in their seed share a row."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from gbn_cli.commands import Parser, run_command
from gbn_core.destination import require_free, staged


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-compare", __doc__)
    parser.add_argument(
        "runs",
        metavar="RUN",
        nargs="+",
        type=Path,
        help="the folder of a run, a sweep or an evaluation",
    )
    parser.add_argument(
        "--format", choices=("text", "markdown", "csv"), default="text", help="of what is printed"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="also write comparison.md, .csv and .png there"
    )
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> None:
    from training.reporting import tables
    from training.reporting.comparison import ranked_rows, read_run, run_folders

    distinct = {
        folder.resolve(): folder for given in arguments.runs for folder in run_folders(given)
    }
    runs = [read_run(folder) for folder in distinct.values()]
    rows = ranked_rows(runs)
    title = tables.caption(runs[0], rows[0].figures)
    texts = {
        "text": tables.as_text(rows, title),
        "markdown": tables.as_text(rows, title, markdown=True),
        "csv": tables.as_csv(rows),
    }
    if arguments.out:
        contents = {
            arguments.out / "comparison.md": texts["markdown"].encode(),
            arguments.out / "comparison.csv": texts["csv"].encode(),
            arguments.out / "comparison.png": tables.as_png(rows, tables.caption(runs[0])),
        }
        for path in contents:
            require_free(path)
        for path, content in contents.items():
            with staged(path) as draft:
                draft.write_bytes(content)
    print(texts[arguments.format], end="")


if __name__ == "__main__":
    sys.exit(main())
