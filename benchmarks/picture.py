"""Draws the README's picture: the first test digits under attack, and what the model reads."""

from matplotlib.figure import Figure

import gbn_keras as gbn
from benchmarks.models import PAPER_THREAT, test_images
from training.reporting.colours import COLOURS

DIGITS = 10


def main() -> None:
    classifier, (images, labels) = (
        gbn.models.pretrained("mnist"),
        test_images("mnist-sample", DIGITS),
    )
    rows = {"clean": images} | {
        norm: gbn.attacks.APGD(norm, radius, early_stop=False)(classifier, images, labels)
        for norm, radius in PAPER_THREAT.radii.items()
    }
    figure = Figure((9, 4.3), layout="constrained")
    for (name, row), panels in zip(rows.items(), figure.subplots(len(rows), DIGITS), strict=True):
        answers = classifier(row).numpy().argmax(1)
        for image, label, answer, panel in zip(row, labels, answers, panels, strict=True):
            panel.imshow(image, cmap="gray", vmin=0, vmax=1)
            panel.set(xticks=[], yticks=[])
            text = str(answer) if answer == label else f"{answer}, wrong"
            panel.set_xlabel(text, labelpad=1, weight="normal" if answer == label else "bold")
        title = f"{name} {PAPER_THREAT.radii[name]:g}" if name != "clean" else name
        panels[0].set_ylabel(title, color=COLOURS[name], weight="bold")
    figure.savefig("docs/attacked-digits.png", dpi=90)


if __name__ == "__main__":
    main()
