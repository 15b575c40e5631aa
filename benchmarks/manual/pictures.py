"""Draws the manual's pictures of images under attack, with a model's answers."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import gbn_keras as gbn
from gbn_cli.loading import load_model
from tests.reference_models import PAPER_THREAT, first_test_images
from training.data import read_image
from training.data.ordering import name_hashes
from training.reporting.colours import COLOURS

DIGITS, PHOTOS = 10, 8


def draw(
    model: Any,
    images: np.ndarray,
    labels: np.ndarray,
    threat: gbn.ThreatModel,
    class_names: Sequence[str],
    path: str,
) -> None:
    rows = {"clean": images} | {
        norm: gbn.attacks.APGD(norm, radius, early_stop=False)(model, images, labels)
        for norm, radius in threat.radii.items()
    }
    figure = Figure((9, 43 / len(images)), layout="constrained")
    for (name, row), panels in zip(
        rows.items(), figure.subplots(len(rows), len(images)), strict=True
    ):
        answers = model(row).numpy().argmax(1)
        for image, label, answer, panel in zip(row, labels, answers, panels, strict=True):
            panel.imshow(image, cmap="gray", vmin=0, vmax=1)
            panel.set(xticks=[], yticks=[])
            text = class_names[answer] + ("" if answer == label else ", wrong")
            weight = "normal" if answer == label else "bold"
            panel.set_xlabel(text, labelpad=1, weight=weight, size=min(10, len(images)))
        title = f"{name} {threat.radii[name]:.3g}" if name != "clean" else name
        panels[0].set_ylabel(title, color=COLOURS[name], weight="bold")
    figure.savefig(path, dpi=90)


def draw_digits() -> None:
    digits, model = first_test_images("mnist-sample", DIGITS), gbn.models.pretrained("mnist")
    draw(model, *digits, PAPER_THREAT, "0123456789", "docs/attacked-digits.png")


def draw_photos(run: Path, flowers: Path) -> None:
    """Draws the run's first test photos, and prints their credits."""
    stored = load_model(run)
    metadata = stored.metadata
    classes, shape, radii = metadata.class_names, metadata.image_shape, metadata.threat
    assert classes and shape and radii
    names = [path.relative_to(flowers).as_posix() for path in flowers.glob("*/*.jpg")]
    first = [names[index] for index in np.argsort(name_hashes(names))[:PHOTOS]]
    images = np.stack([read_image(flowers / name, shape) for name in first])
    labels = np.array([classes.index(name.partition("/")[0]) for name in first])
    threat = gbn.ThreatModel(**radii)
    draw(stored.function, images, labels, threat, classes, "docs/attacked-photos.png")
    credits = (flowers / "LICENSE.txt").read_text().splitlines()
    print(*(line for name in first for line in credits if line.startswith(name)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", nargs=2, type=Path, metavar=("RUN", "FLOWERS"), help="in place of the digits"
    )
    if photos := parser.parse_args().photos:
        draw_photos(*photos)
    else:
        draw_digits()


if __name__ == "__main__":
    main()
