"""A figure for each analysis. Accuracies come in as fractions and are drawn in percent."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gbn_keras.analysis import Alignment, Gap
from training.reporting.colours import COLOURS, MARKERS

MOST_CHANNELS = 16
ACCURACY = {"ylabel": "Accuracy (%)", "ylim": (0, 105)}


def _grid(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Figure, Any]:
    figure = Figure((size[0] * columns, size[1] * rows + 0.4), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, **options)
    for panel in panels.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _style(domain: str) -> dict[str, Any]:
    """A branch that stands for no single domain is black, and a second mode is amber."""
    colour = "#e69f00" if domain == "mode 1" else COLOURS.get(domain, "black")
    return {"color": colour, "marker": MARKERS.get(domain, "+" if domain == "plain" else "x")}


def _legend(figure: Figure, panel: Axes, title: str | None = None) -> None:
    handles, names = panel.get_legend_handles_labels()
    figure.legend(
        handles, names, loc="outside upper center", ncols=len(names), title=title, frameon=False
    )


def _whole_numbers(axis: Any) -> None:
    axis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))


def branch_statistics(layers: list[dict[str, np.ndarray]], branches: Sequence[str]) -> Figure:
    across = 1 if len(layers) <= 4 else 2
    figure, panels = _grid(math.ceil(len(layers) / across), 2 * across, (4.6 / across**0.5, 2.0))
    pairs = panels.reshape(-1, 2)
    entries = {}
    for number, (layer, pair) in enumerate(zip(layers, pairs, strict=False)):
        for (statistic, table), panel in zip(layer.items(), pair, strict=True):
            shown = np.arange(0, table.shape[1], math.ceil(table.shape[1] / MOST_CHANNELS))
            modes = [f"mode {each}" for each in range(len(table))]
            names = branches if len(table) == len(branches) else modes if modes[1:] else ["plain"]
            for name, values in zip(names, table, strict=True):
                (entries[name],) = panel.plot(
                    shown, values[shown], linewidth=0.7, markersize=4, **_style(name)
                )
            panel.set(xlabel="Channel", ylabel=statistic.title(), title=f"Layer {number}")
            _whole_numbers(panel.xaxis)
    for unused in pairs[len(layers) :].flat:
        unused.remove()
    figure.legend(
        entries.values(),
        entries,
        loc="outside upper center",
        ncols=5,
        title="Branch",
        frameon=False,
    )
    return figure


def alignment(layers: Mapping[int, Mapping[str, Alignment]], domains: Sequence[str]) -> Figure:
    figure, panels = _grid(2, len(layers), (3.8, 3.6))
    for (number, sides), column in zip(layers.items(), panels.T, strict=True):
        for (side, result), panel in zip(sides.items(), column, strict=True):
            # Each domain is drawn smaller than the last, so that versions that coincide all show.
            for domain, points, size in zip(
                domains, result.embedding, (70, 30, 16, 5), strict=False
            ):
                panel.scatter(*points.T, s=size, alpha=0.8, lw=0, label=domain, **_style(domain))
            panel.set(xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
            panel.set_title(f"{side.title()} layer {number}: alignment {result.score:.2f}", size=11)
    _legend(figure, panels[0, 0])
    return figure


def gate_accuracy(
    confusions: Mapping[str, Mapping[str, np.ndarray]], own_branch: Mapping[str, int]
) -> Figure:
    figure, (panels,) = _grid(1, len(confusions), (4.4, 3.0), sharey=True)
    for (attack, confusion), panel in zip(confusions.items(), panels, strict=True):
        for domain in (name for name in confusion if name in own_branch):
            shares = 100 * confusion[domain][:, own_branch[domain]]
            panel.plot(shares, label=domain, clip_on=False, **_style(domain))
        panel.set(title=attack, xlabel="Gate", ylabel="Sent to own branch (%)", ylim=(0, 105))
        _whole_numbers(panel.xaxis)
    _legend(figure, panels[0], "Images")
    return figure


def gate_confusion(
    confusions: Mapping[str, Mapping[str, np.ndarray]], branches: Sequence[str]
) -> Figure:
    domains = next(iter(confusions.values()))
    gates = len(domains["clean"])
    figure, panels = _grid(len(confusions), len(domains), (2.5, 1.1 + 0.26 * gates))
    for (attack, confusion), row in zip(confusions.items(), panels, strict=True):
        for domain, panel in zip(domains, row, strict=True):
            if domain not in confusion:
                panel.remove()
                continue
            _table(panel, confusion[domain], [domain] * len(branches))
            panel.set_xticks(range(len(branches)), branches)
            panel.set(xlabel="Branch chosen", ylabel="Gate", yticks=range(gates))
            panel.set_title("Clean images" if domain == "clean" else f"{attack}, {domain}", size=11)
    return figure


def _table(panel: Axes, shares: np.ndarray, column_domains: Sequence[str]) -> None:
    """Percentages, each on its column's colour, which is deeper for larger ones."""
    tints = np.array([colors.to_rgb(_style(domain)["color"]) for domain in column_domains])
    panel.imshow(1 - 0.7 * shares[..., None] * (1 - tints), aspect="auto")
    for (row, column), share in np.ndenumerate(shares):
        panel.text(column, row, f"{100 * share:.0f}", ha="center", va="center", size=9)


def grouped_accuracy(groups: Mapping[str, Mapping[str, float]], xlabel: str) -> Figure:
    """A group of bars for each key, and in it a bar for each domain."""
    domains = list(next(iter(groups.values())))
    figure, ((panel,),) = _grid(1, 1, (max(5.0, 1.2 + 0.34 * len(groups) * (len(domains) + 1)), 3))
    width = 1 / (len(domains) + 1)
    for offset, domain in enumerate(domains):
        places = np.arange(len(groups)) + width * (offset - (len(domains) - 1) / 2)
        heights = [100 * group[domain] for group in groups.values()]
        bars = panel.bar(places, heights, width, color=COLOURS[domain], label=domain)
        panel.bar_label(bars, fmt="%.0f", size=8)
    panel.set_xticks(range(len(groups)), list(groups))
    panel.set(xlabel=xlabel, ylabel="Accuracy (%)", ylim=(0, 108))
    _legend(figure, panel)
    return figure


def accuracy_by_steps(curves: Mapping[str, np.ndarray]) -> Figure:
    figure, ((panel,),) = _grid(1, 1, (6.0, 3.2))
    for norm, curve in curves.items():
        steps = np.arange(1, len(curve))
        panel.plot(steps, 100 * curve[1:], label=norm, markevery=0.2, **_style(norm))
    panel.set(xlabel="PGD steps", xscale="log", **ACCURACY)
    panel.xaxis.set_major_formatter("{x:g}")
    _legend(figure, panel)
    return figure


def accuracy_by_radius(
    curves: Mapping[str, Mapping[float, float]], radii: Mapping[str, float]
) -> Figure:
    figure, (panels,) = _grid(1, len(curves), (3.2, 2.6), sharey=True)
    for (norm, curve), panel in zip(curves.items(), panels, strict=True):
        panel.axvline(radii[norm], color="black", linestyle=":", linewidth=1)
        shares = [100 * share for share in curve.values()]
        panel.plot(list(curve), shares, clip_on=False, **_style(norm))
        panel.set(xlabel=f"{norm} radius")
    panels[0].set(**ACCURACY)
    return figure


def fourier_sensitivity(down: np.ndarray, across: np.ndarray, errors: np.ndarray) -> Figure:
    figure, ((panel,),) = _grid(1, 1, (5.4, 4.0))
    cells = panel.pcolormesh(across, down, 100 * errors, cmap="cividis", vmin=0)
    figure.colorbar(cells, label="Error rate (%)")
    unit = "frequency (cycles per image)"
    panel.set(xlabel=f"Horizontal {unit}", ylabel=f"Vertical {unit}", aspect="equal")
    return figure


def mixture_gap(gaps: Mapping[str, Mapping[str, Gap]]) -> Figure:
    """For each norm, the gaps when the statistics come from it alone."""
    units = {"mean": "standard deviations", "variance": "share of the variance"}
    figure, (panels,) = _grid(1, 2, (4.4, 3.6))
    for (statistic, unit), panel in zip(units.items(), panels, strict=True):
        panel.axline((0, 0), slope=1, color="black", linewidth=0.6)
        for domain, gap in gaps.items():
            panel.scatter(*gap[statistic], s=12, alpha=0.7, lw=0, label=domain, **_style(domain))
        panel.set(title=f"{statistic.title()} ({unit})")
        panel.set(xlabel="Gap that Theorem 1 predicts", ylabel="Measured gap")
    _legend(figure, panels[0], "From an even mixture to only")
    return figure
