"""A comparison as terminal text, Markdown, CSV and a chart."""

import io
import re
from collections.abc import Collection

from tabulate import tabulate

from training.cells import csv_text, one_line
from training.reporting.colours import COLOURS
from training.reporting.comparison import Figure, Row, Run


def caption(run: Run, columns: Collection[str] = ()) -> str:
    radii = ", ".join(f"{norm} {radius:.4g}" for norm, radius in run.terms["radii"].items())
    text = (
        f"Accuracy (%) on {run.examples} images; {radii}; suite {run.terms['suite']}, version "
        f"{run.terms['suite_version']}."
    )
    if "test_clean" in columns:
        text += f" The test_ columns are on all {run.test_examples} test images."
    if any("balanced" in column for column in columns):
        text += " Balanced: the mean over classes."
    if "balanced_clean" in columns:
        fewest = min(row["examples"] for row in run.classes)
        text += f" The rarest class has {fewest} of the {run.examples} images."
    return text


def _cell(figure: Figure) -> str:
    spread = "" if figure.deviation is None else f" ± {100 * figure.deviation:.1f}"
    if figure.low is None or figure.high is None:
        return f"{100 * figure.mean:.1f}{spread}"
    return f"{100 * figure.mean:.1f}{spread} [{100 * figure.low:.1f}, {100 * figure.high:.1f}]"


def _name(row: Row, markdown: bool) -> str:
    name = one_line(row.name)
    return re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", name) if markdown else name


def _verdicts(rows: list[Row], markdown: bool) -> str:
    lines = []
    for row in rows:
        if row.pairing:
            worse, better, chance = row.pairing
            verdict = "really differs" if chance < 0.05 else "cannot be told apart"
            counts = f"worse on {worse} images, better on {better}; p = {chance:.2g}"
            lines.append(f"- {_name(row, markdown)}: {verdict} ({counts})")
    if not lines:
        return ""
    scope = "This is about these trained models, not about other seeds."
    return (
        f"\nImage by image against {_name(rows[0], markdown)}. {scope}\n\n"
        + "\n".join(lines)
        + "\n"
    )


def as_text(rows: list[Row], title: str, markdown: bool = False) -> str:
    cells = [
        [
            _name(row, markdown),
            row.runs,
            *map(_cell, row.figures.values()),
            "" if row.weights is None else f"{row.weights:,}",
            "" if row.seconds is None else f"{row.seconds / 60:.1f} min",
            "yes" if row.has_warnings else "",
        ]
        for row in rows
    ]
    headers = ["Method", "Runs", *rows[0].figures, "Weights", "Training", "Warnings"]
    table = tabulate(cells, headers, "github" if markdown else "simple", disable_numparse=True)
    legend = "Brackets: 95% interval for the choice of images. ±: standard deviation over seeds."
    return f"{title}\n\n{table}\n\n{legend}\n{_verdicts(rows, markdown)}"


def as_csv(rows: list[Row]) -> str:
    """Accuracies are fractions."""
    columns = [
        f"{name}{part}" for name in rows[0].figures for part in ("", "_std", "_low", "_high")
    ]
    columns += ["weights", "training_seconds", "has_warnings", "p_value_against_best"]
    lines: list[list[object]] = [["method", "runs", *columns]]
    for row in rows:
        numbers = [
            value if value is None else round(value, 6)
            for figure in row.figures.values()
            for value in (figure.mean, figure.deviation, figure.low, figure.high)
        ]
        rest = [row.weights, row.seconds, row.has_warnings, row.pairing and row.pairing.p_value]
        lines.append([row.name, row.runs, *numbers, *rest])
    return csv_text(lines)


def as_png(rows: list[Row], title: str) -> bytes:
    from matplotlib.figure import Figure as Canvas  # It is slow to import.

    columns = [column for column in rows[0].figures if column in COLOURS]
    canvas = Canvas(figsize=(3 + 1.8 * len(columns), 1.4 + 0.33 * len(rows)), layout="constrained")
    panels = canvas.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for panel, column in zip(panels, columns, strict=True):
        figures = [row.figures[column] for row in rows]
        panel.barh(range(len(rows)), [100 * each.mean for each in figures], color=COLOURS[column])
        lows, highs = ([100 * getattr(each, end) for each in figures] for end in ("low", "high"))
        panel.hlines(range(len(rows)), lows, highs, color="black", linewidth=1.2)
        panel.set(title=column, xlim=(0, 100), xlabel="Accuracy (%)")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [one_line(row.name) for row in rows], parse_math=False)
    panels[0].invert_yaxis()
    canvas.suptitle(f"{title}\nLines: 95% intervals.", fontsize="medium")
    stream = io.BytesIO()
    canvas.savefig(stream, format="png", dpi=130)
    return stream.getvalue()
