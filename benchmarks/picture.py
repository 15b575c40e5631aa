"""Draws the first test digits under attack, and what the pretrained model reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import gbn_keras as gbn
from benchmarks.models import PAPER_THREAT, test_images
from training.reporting.colours import COLOURS

DIGITS = 10


def draw(
    classifier: Any,
    images: np.ndarray,
    labels: np.ndarray,
    threat: gbn.ThreatModel,
    class_names: Sequence[str],
    path: str,
) -> None:
    rows = {"clean": images} | {
        norm: gbn.attacks.APGD(norm, radius, early_stop=False)(classifier, images, labels)
        for norm, radius in threat.radii.items()
    }
    figure = Figure((9, 43 / len(images)), layout="constrained")
    for (name, row), panels in zip(
        rows.items(), figure.subplots(len(rows), len(images)), strict=True
    ):
        answers = classifier(row).numpy().argmax(1)
        for image, label, answer, panel in zip(row, labels, answers, panels, strict=True):
            panel.imshow(image, cmap="gray", vmin=0, vmax=1)
            panel.set(xticks=[], yticks=[])
            text = class_names[answer] + ("" if answer == label else ", wrong")
            weight = "normal" if answer == label else "bold"
            panel.set_xlabel(text, labelpad=1, weight=weight, size=min(10, len(images)))
        title = f"{name} {threat.radii[name]:.3g}" if name != "clean" else name
        panels[0].set_ylabel(title, color=COLOURS[name], weight="bold")
    figure.savefig(path, dpi=90)


def main() -> None:
    digits = test_images("mnist-sample", DIGITS)
    classifier = gbn.models.pretrained("mnist")
    draw(classifier, *digits, PAPER_THREAT, "0123456789", "docs/attacked-digits.png")


if __name__ == "__main__":
    main()
