"""Accuracy against radius, from each image's smallest example."""

import io

import numpy as np
from matplotlib.figure import Figure

from gbn_keras import Report
from training.reporting.colours import COLOURS


def curves_png(report: Report) -> bytes:
    figure = Figure(figsize=(0.6 + 3.2 * len(report.smallest_radius), 3), layout="constrained")
    panels = figure.subplots(1, len(report.smallest_radius), sharey=True, squeeze=False)[0]
    for panel, (norm, smallest) in zip(panels, report.smallest_radius.items(), strict=True):
        found = np.sort(smallest[np.isfinite(smallest)])
        end = 1.1 * max(report.radii[norm], np.quantile([0, *found], 0.98))
        radii = np.unique([0, *found[found < end], end])
        accuracies = 100 * (1 - np.searchsorted(found, radii, "right") / len(smallest))
        panel.step(radii, accuracies, where="post", color=COLOURS[norm])
        panel.axvline(report.radii[norm], color="grey", linestyle=":")
        panel.set(xlabel=f"{norm} radius", xlim=(0, end), ylim=(0, 101))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Accuracy (%), at most")
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=130)
    return stream.getvalue()
