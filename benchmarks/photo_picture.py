"""Draws the README's picture: a run's first test photos under attack. It prints their credits."""

import argparse
from pathlib import Path

import numpy as np

import gbn_keras as gbn
from benchmarks.picture import draw
from export.loading import load_model
from training.data import read_image
from training.data.ordering import name_hashes

PHOTOS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("flowers", type=Path)
    arguments = parser.parse_args()
    model, root = load_model(arguments.run), arguments.flowers
    classes, shape, radii = (
        model.metadata.class_names,
        model.metadata.image_shape,
        model.metadata.threat,
    )
    assert classes and shape and radii
    names = [path.relative_to(root).as_posix() for path in root.glob("*/*.jpg")]
    first = [names[index] for index in np.argsort(name_hashes(names))[:PHOTOS]]
    images = np.stack([read_image(root / name, shape) for name in first])
    labels = np.array([classes.index(name.partition("/")[0]) for name in first])
    threat = gbn.ThreatModel(**radii)
    draw(model.function, images, labels, threat, classes, "docs/attacked-photos.png")
    credits = (root / "LICENSE.txt").read_text().splitlines()
    print(*(line for name in first for line in credits if line.startswith(name)), sep="\n")


if __name__ == "__main__":
    main()
