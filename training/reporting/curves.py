"""Accuracy against radius, from each image's smallest example and from its certificate."""

import io

import numpy as np
from matplotlib.figure import Figure

from gbn_keras import Report
from training.reporting.colours import COLOURS


def curves_png(report: Report, has_searched: bool) -> bytes:
    """`has_searched` says whether each image's smallest example was looked for."""
    figure = Figure(figsize=(0.6 + 3.2 * len(report.radii), 3), layout="constrained")
    panels = figure.subplots(1, len(report.radii), sharey=True, squeeze=False)[0]
    for panel, norm in zip(panels, report.radii, strict=True):
        sizes = (report.smallest_radius if has_searched else report.certified_radius)[norm]
        end = 1.1 * max(report.radii[norm], np.quantile([0, *sizes[np.isfinite(sizes)]], 0.98))
        if has_searched:
            panel.step(*_steps(sizes, end), where="post", color=COLOURS[norm])
        if report.certified:
            floor = _steps(report.certified_radius[norm], end)
            panel.fill_between(*floor, step="post", color=COLOURS[norm], alpha=0.35)
        panel.axvline(report.radii[norm], color="grey", linestyle=":")
        panel.set(xlabel=f"{norm} radius", xlim=(0, end), ylim=(0, 101))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Accuracy (%)" if report.certified else "Accuracy (%), at most")
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=130)
    return stream.getvalue()


def _steps(sizes: np.ndarray, end: float) -> tuple[np.ndarray, np.ndarray]:
    """Radii up to `end`, and the percentage of `sizes` above each."""
    radii = np.unique([0, *sizes[sizes < end], end])
    return radii, 100 * (1 - np.searchsorted(np.sort(sizes), radii, "right") / len(sizes))
