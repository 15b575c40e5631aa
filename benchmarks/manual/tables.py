"""Rebuilds the manual's tables of figures from `benchmarks/results`.

A page asks for one with a line `<!-- table: NAME FILE... -->`, and gets it below that line.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path

from benchmarks.manual.comparison_table import comparison_table
from benchmarks.manual.markdown import markdown_table, percent
from benchmarks.measurements import Json, grouped
from gbn_core.destination import write_text

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("gbn_keras/**/*.md")]
NORMS = ("l1", "l2", "linf")

_PLACE = re.compile(r"^<!-- table: (\S+) (.+) -->\n(?:\|.*\n)*", re.MULTILINE)
_LABELS = {
    "pretrained-mnist": '`pretrained("mnist")`',
    "pretrained-cifar10": '`pretrained("cifar10")`',
    "pretrained-tiny-imagenet": '`pretrained("tiny-imagenet")`',
    "pretrained-tiny-imagenet-paper": "The same, at the paper's radii",
    "flowers": "`gbn-train --data flowers/`",
    "flowers-5-minutes": "`gbn-train --data flowers/ --minutes 5`",
    "fashion": "`gbn-train --data fashion-mnist/ --examples 200`",
    "hand-signs": "`gbn-train --data hand-signs.zip --epochs 27 --examples 30`",
    "first-run": "`make run`",
    "robustness-0.5": "`--robustness 0.5`",
    "robustness-1": "`--robustness 1`",
    "robustness-2": "`--robustness 2`",
    "certified-flowers": "Flowers, `--epochs 400`",
    "certified-flowers-quarter": "Flowers, `--epochs 400`",
    "certified-cifar10": "CIFAR-10, `--epochs 100`",
    "paper-mnist": "`paper-mnist`",
    "paper-mnist-autoattack": "`paper-mnist`",
}


def reports(files: dict[str, Json]) -> str:
    rows = [
        [
            _LABELS[name],
            percent(report["clean"]),
            *(percent(report["norms"][norm]["accuracy"]) for norm in NORMS),
            "{} [{}, {}]".format(*map(percent, (report["union"], *report["union_interval"]))),
            f"`{report['suite']}` {report['suite_version']}, {report['examples']:,} images",
        ]
        for name, report in files.items()
    ]
    headings = ["Model", "Clean", *NORMS, "Union", "Attacked with"]
    if all(report.get("test_clean") for report in files.values()):
        headings.append("Clean, whole test set")
        for row, report in zip(rows, files.values(), strict=True):
            row.append(percent(report["test_clean"]))
    return markdown_table(headings, rows)


def certified(files: dict[str, Json]) -> str:
    rows = [
        [
            _LABELS[name],
            " / ".join(f"{report['norms'][norm]['radius']:.3g}" for norm in NORMS),
            f"{report['test_examples']:,}",
            percent(report["test_clean"]),
            *(percent(report["test_certified"][key]) for key in (*NORMS, "union")),
        ]
        for name, report in files.items()
    ]
    return markdown_table(["Run", "Radii", "Images", "Clean", *NORMS, "Union"], rows)


def photo_starts(found: Json) -> str:
    """From figures by `DATA/STEPS/START/RATE`. Each start is shown at its rate of best union."""
    rows = []
    for name, runs in sorted(grouped(found).items()):
        data, steps, start = name.split("/")
        rate, best = max(sorted(runs.items()), key=lambda item: item[1]["union"])
        rows.append(
            [data, steps, f"`{start}`", rate, percent(best["clean"]), percent(best["union"])]
        )
    return markdown_table(["Data", "Steps", "Start", "Learning rate", "Clean", "Union"], rows)


def _heading(attack: str, found: Json) -> str:
    """A suite is named with the version that was measured."""
    version = found["settings"]["suites"].get(attack)
    return f"`{attack}` {version}" if version else attack


def suite_times(found: Json) -> str:
    """From counts and times by `MODEL/SUITE`."""
    models = grouped(found)
    suites = [
        suite
        for suite in ("standard", "quick", "autoattack", "pyautoattack")
        if any(suite in runs for runs in models.values())
    ]

    def cell(run: Json) -> str:
        return f"{' / '.join(str(run['left'][norm]) for norm in NORMS)} in {run['seconds']:.0f} s"

    def speedup(runs: Json) -> str:
        if not runs.keys() >= {"standard", "pyautoattack"}:
            return ""
        return f"{runs['pyautoattack']['seconds'] / runs['standard']['seconds']:.1f}"

    rows = [
        [
            f"`{name}`",
            next(iter(runs.values()))["images"],
            *(cell(runs[suite]) if suite in runs else "" for suite in suites),
            speedup(runs),
        ]
        for name, runs in models.items()
    ]
    headings = [_heading(suite, found) for suite in suites]
    return markdown_table(["Model", "Images", *headings, "Speed-up"], rows)


def strength(found: Json) -> str:
    """From counts by `standard/MODEL/NORM` and `autoattack/MODEL/NORM`."""
    rows = []
    for key, reference in found.items():
        if key.startswith("autoattack/"):
            _, name, norm = key.split("/")
            ours = found[f"standard/{name}/{norm}"]
            ball = f"{norm} {ours['radius']:.3g}"
            rows.append([f"`{name}`", ball, ours["examples"], ours["robust"], reference])
    headings = ["Model", "Radius", "Images", _heading("standard", found), "AutoAttack"]
    return markdown_table(headings, rows)


def hidden_gradients(found: Json) -> str:
    """From counts by `DEFENCE/ATTACK`."""
    defences = grouped(found)
    attacks = sorted({attack for counts in defences.values() for attack in counts})
    rows = [
        [name, *(" / ".join(map(str, counts.get(attack, ()))) for attack in attacks)]
        for name, counts in defences.items()
    ]
    headings = [_heading(attack, found) for attack in attacks]
    return markdown_table([f"Defence, {found['settings']['examples']} images", *headings], rows)


def _speed_rows(files: dict[str, Json], key: str) -> list[Json]:
    parts = [part for found in files.values() for part in found["parts"].values()]
    return [row for part in parts for row in part if key in row]


def timings(files: dict[str, Json]) -> str:
    rows = [
        [
            row["work"],
            *(f"{row['seconds'][row[side]]:.3g} s, {row[side]}" for side in ("ours", "reference")),
            "{:.2f} ({:.2f} to {:.2f})".format(row["ratio"], *row["spread"]),
            row["rounds"],
        ]
        for row in _speed_rows(files, "ratio")
    ]
    return markdown_table(["Work", "Ours", "Reference", "Ratio", "Rounds"], rows)


def memory(files: dict[str, Json]) -> str:
    rows = [
        [row["work"], f"{row['seconds']:.0f}", f"{row['peak_gb']:.1f}"]
        for row in _speed_rows(files, "peak_gb")
    ]
    return markdown_table(["Work", "Seconds", "Peak GiB"], rows)


_OF_SEVERAL_FILES = {
    "reports": reports,
    "certified": certified,
    "timings": timings,
    "memory": memory,
}
_OF_ONE_FILE: dict[str, Callable[[Json], str]] = {
    "comparison": comparison_table,
    "photo_starts": photo_starts,
    "strength": strength,
    "suites": suite_times,
    "hidden_gradients": hidden_gradients,
}


def rebuilt(page: str) -> str:
    def table(place: re.Match[str]) -> str:
        kind, names = place[1], place[2].split()
        files = {name: json.loads((RESULTS / f"{name}.json").read_bytes()) for name in names}
        if kind in _OF_SEVERAL_FILES:
            built = _OF_SEVERAL_FILES[kind](files)
        else:
            built = _OF_ONE_FILE[kind](*files.values())
        return f"<!-- table: {kind} {place[2]} -->\n{built}"

    return _PLACE.sub(table, page)


if __name__ == "__main__":
    for path in PAGES:
        write_text(path, rebuilt(path.read_text()))
