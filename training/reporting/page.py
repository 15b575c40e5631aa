"""`report.html`: one file, with its pictures inside."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from gbn_core.predictor import describe_guesses
from gbn_keras import Report
from gbn_keras.evaluation.report import interval
from gbn_keras.evaluation.summary import RecordedExamples

PICTURES_PER_NORM = 9
LONGEST_SIDE = 224


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("training.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = "{:.1%}".format
    return environment.get_template(name)


def render_page(
    summary: dict[str, Any],
    report: Report,
    examples: RecordedExamples,
    places: np.ndarray,
    files: Sequence[str],
    curves: bytes | None,
) -> str:
    """`places` are the images' rows in the whole test set."""
    names = summary["class_names"]
    return template("report.html").render(
        report=summary,
        test=report.test,
        is_cascade=report.is_cascade,
        interval=interval,
        is_unequal=report.has_unequal_classes,
        balance_caveat=report.balance_caveat,
        guesses=describe_guesses(report.convention),
        attacked=list(report.survives),
        pictures={
            norm: _broken_examples(report, examples, places, files, norm)
            for norm in report.survives
        },
        curves=curves and _png_uri(curves),
        class_name=lambda label: names[label] if 0 <= label < len(names) else f"class {label}",
    )


def _broken_examples(
    report: Report, examples: RecordedExamples, places: np.ndarray, files: Sequence[str], norm: str
) -> list[dict[str, Any]]:
    """The weakest first."""
    rows, smallest = (
        np.flatnonzero(report.is_correct & ~report.survives[norm]),
        report.smallest_radius[norm],
    )
    shown, images = [], examples.evaluation.images
    for row in rows[np.argsort(smallest[rows], kind="stable")][:PICTURES_PER_NORM]:
        [attacked] = examples.rows(norm, np.array([row]))
        clean = images[row : row + 1].reshape(images.shape)
        change = attacked - clean
        shown.append(
            {
                "index": places[row],
                "file": files[row],
                "label": report.labels[row],
                "prediction": report.predictions[norm][row],
                "distance": smallest[row],
                "clean": _data_uri(clean),
                "change": _data_uri(0.5 + change / (2 * max(np.abs(change).max(), 1e-12))),
                "attacked": _data_uri(attacked),
            }
        )
    return shown


def _data_uri(image: np.ndarray) -> str:
    pixels = (image * 255).round().astype("uint8")
    picture = Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    stream = io.BytesIO()
    picture.save(stream, "png")
    return _png_uri(stream.getvalue())


def _png_uri(content: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"
