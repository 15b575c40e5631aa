"""Rebuilds the manual's tables of figures from `benchmarks/results`.

A page asks for one with a line `<!-- table: NAME FILE... -->`, and gets it below that line.
"""

import json
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.comparison_table import comparison_table
from benchmarks.markdown import markdown_table, percent
from gbn_core.destination import write_text

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("gbn_keras/**/*.md")]
NORMS = ("l1", "l2", "linf")
Json = dict[str, Any]

_PLACE = re.compile(r"^<!-- table: (\S+) (.+) -->\n(?:\|.*\n)*", re.MULTILINE)
_LABELS = {
    "pretrained-mnist": '`pretrained("mnist")`',
    "pretrained-mnist-standard-4": "The same",
    "pretrained-mnist-1": '`pretrained("mnist-1")`',
    "pretrained-mnist-1-standard-4": "The same",
    "pretrained-cifar10": '`pretrained("cifar10")`',
    "cifar10-twin": "Its plain twin",
    "flowers": "`gbn-train --data flowers/`",
    "fashion": "`gbn-train --data fashion-mnist/ --examples 200`",
    "hand-signs": "`gbn-train --data hand-signs.zip --examples 30`",
    "first-run": "`make run`",
    "paper-mnist": "`paper-mnist`, 28 epochs",
    "paper-mnist-own-attacks": "The same",
}


def _judge(report: Json) -> str:
    return f"`{report['suite']}` {report['suite_version']}, {report['examples']:,} images"


def reports(**files: Json) -> str:
    rows = [
        [
            _LABELS[name],
            percent(report["clean"]),
            *(percent(report["norms"][norm]["accuracy"]) for norm in NORMS),
            "{} [{}, {}]".format(*map(percent, (report["union"], *report["union_interval"]))),
            _judge(report),
        ]
        for name, report in files.items()
    ]
    return markdown_table(["Model", "Clean", *NORMS, "Union", "Judged by"], rows)


def twins(runs: Json) -> str:
    """From figures by `NAME-SEED`."""
    groups: dict[str, list[Json]] = {}
    for key, figures in runs.items():
        groups.setdefault(key.rpartition("-")[0], []).append(figures)
    rows = [
        [
            name,
            *(percent(*(run[key] for run in seeds)) for key in ("clean", *NORMS, "union")),
            ", ".join(percent(run["union"]) for run in seeds),
        ]
        for name, seeds in groups.items()
    ]
    return markdown_table(["Model", "Clean", *NORMS, "Union", "Union by seed"], rows)


def photo_gates(runs: Json) -> str:
    """From figures by `DATA/VARIANT/SEED`."""
    groups: dict[tuple[str, ...], list[Json]] = {}
    for key, figures in runs.items():
        groups.setdefault(tuple(key.split("/")[:2]), []).append(figures)
    rows = [
        [
            *names,
            *(percent(*(run[key] for run in seeds)) for key in ("clean", "union")),
            ", ".join(percent(run["union"]) for run in seeds),
            f"{statistics.fmean(run['seconds'] for run in seeds):.0f}",
        ]
        for names, seeds in groups.items()
    ]
    return markdown_table(["Data", "Model", "Clean", "Union", "Union by seed", "Seconds"], rows)


def short_attacks(found: Json) -> str:
    """From the images that `benchmarks.abs_row` left standing."""
    left = [set(found[f"{norm}/apgd"]) for norm in NORMS]
    columns = (found["clean"], *left, set.intersection(*left))
    shares = [percent(len(each) / found["examples"]) for each in columns]
    judge = f"PGD and short APGD, {found['examples']} images"
    return markdown_table(["Clean", *NORMS, "Union", "Judged by"], [[*shares, judge]])


def fixed_gates(found: Json) -> str:
    fixed = {name.replace("_", " "): each for name, each in found.items() if "union" in each}
    rows = [
        [row, *(percent(each[row.lower()]) for each in fixed.values())]
        for row in ("Clean", "Union")
    ]
    return markdown_table(["Gates fixed to", *fixed], rows)


def gate_signal(found: Json) -> str:
    inputs = next(iter(found.values()))
    return markdown_table(
        ["Data", *inputs], ([k, *map(percent, v.values())] for k, v in found.items())
    )


def dead_gate(found: Json) -> str:
    steps = sorted(next(iter(found.values())), key=int)
    rows = [
        [name, *(run[step]["alive"] for step in steps), percent(run[steps[-1]]["gate_accuracy"])]
        for name, run in found.items()
    ]
    return markdown_table(
        ["Start", *(f"After {step} steps" for step in steps), "Gate's accuracy"], rows
    )


def suite_times(found: Json, kind: str, suites: Sequence[str]) -> str:
    names = dict.fromkeys(key.split("/")[1] for key in found if key.startswith(f"{kind}/"))
    runs = {name: [found[f"{kind}/{name}/{suite}"] for suite in suites] for name in names}

    def cell(run: Json) -> str:
        return f"{' / '.join(str(run['left'][norm]) for norm in NORMS)} in {run['seconds']:.0f} s"

    rows = [[f"`{name}`", row[0]["images"], *map(cell, row)] for name, row in runs.items()]
    totals = [
        f"{sum(sum(run['left'].values()) for run in column)} in "
        f"{sum(run['seconds'] for run in column):.0f} s"
        for column in zip(*runs.values(), strict=True)
    ]
    return markdown_table(["Model", "Images", *suites], [*rows, ["All", "", *totals]])


def strength(found: Json) -> str:
    rows = []
    for key, peer in found.items():
        kind, name, norm = key.split("/")[:3]
        if kind == "autoattack":
            ours, ball = found[f"standard/{name}/{norm}"], f"{norm} {peer['radius']:.3g}"
            rows.append([f"`{name}`", ball, peer["examples"], ours["standing"], peer["robust"]])
    return markdown_table(["Model", "Ball", "Images", "`standard`", "AutoAttack"], rows)


def single_attacks(found: Json) -> str:
    def mean(*parts: str) -> str:
        start = "{}/mnist_convex/{}/{}/".format(*parts)
        return f"{statistics.fmean(n for key, n in found.items() if key.startswith(start)):.1f}"

    names = ("apgd-ce", "apgd-t", "fab-t", "square")
    rows = [
        [norm, *(f"{mean('ours', norm, name)} / {mean('peer', norm, name)}" for name in names)]
        for norm in NORMS
    ]
    return markdown_table(["Norm", *names], rows)


def hidden_gradients(found: Json) -> str:
    rows = [
        [name, *(" / ".join(map(str, left)) for left in row.values())]
        for name, row in found["left"].items()
    ]
    return markdown_table(["In front of the model", *next(iter(found["left"].values()))], rows)


def frameworks(found: Json) -> str:
    rows = [
        [name, percent(each["clean"]), percent(each["attacked"]), each["seconds"]]
        for name, each in found.items()
        if isinstance(each, dict)
    ]
    return markdown_table(["Form", "Clean", "Under PGD", "Seconds"], rows)


def _speed_rows(found: Json, key: str) -> list[Json]:
    return [row for part in found["parts"].values() for row in part if key in row]


def races(found: Json) -> str:
    rows = [
        [
            row["work"],
            *(f"{row['seconds'][row[side]]:.3g} s, {row[side]}" for side in ("ours", "peer")),
            "{:.2f} ({:.2f} to {:.2f})".format(row["ratio"], *row["spread"]),
            row["rounds"],
        ]
        for row in _speed_rows(found, "ratio")
    ]
    return markdown_table(["Work", "Ours", "Peer", "Peer's time / ours", "Rounds"], rows)


def memory(**files: Json) -> str:
    rows = [
        [row["work"], f"{row['seconds']:.0f}", f"{row['peak_gb']:.1f}"]
        for found in files.values()
        for row in _speed_rows(found, "peak_gb")
    ]
    return markdown_table(["Work", "Seconds", "Peak GiB"], rows)


_OF_SEVERAL_FILES: dict[str, Callable[..., str]] = {"reports": reports, "memory": memory}
_OF_ONE_FILE: dict[str, Callable[[Json], str]] = {
    "comparison": comparison_table,
    "suites": lambda found: suite_times(found, "suites", ("standard-4", "standard", "quick")),
    "peer": lambda found: suite_times(found, "peer", ("autoattack", "standard")),
    "peer_on_few": lambda found: suite_times(found, "peer-on-few", ("autoattack", "standard")),
    **{
        each.__name__: each
        for each in (
            twins, fixed_gates, gate_signal, dead_gate, strength, single_attacks,
            hidden_gradients, frameworks, races, short_attacks, photo_gates,
        )
    },
}  # fmt: skip


def rebuilt(page: str) -> str:
    def table(place: re.Match[str]) -> str:
        kind, names = place[1], place[2].split()
        files = {name: json.loads((RESULTS / f"{name}.json").read_bytes()) for name in names}
        if kind in _OF_SEVERAL_FILES:
            built = _OF_SEVERAL_FILES[kind](**files)
        else:
            built = _OF_ONE_FILE[kind](*files.values())
        return f"<!-- table: {kind} {place[2]} -->\n{built}"

    return _PLACE.sub(table, page)


if __name__ == "__main__":
    for path in PAGES:
        write_text(path, rebuilt(path.read_text()))
