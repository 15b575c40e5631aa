"""`report.html`: one file, with its pictures inside."""

import base64
import datetime
import io
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from gbn_core.predictor import describe_guesses
from gbn_keras import Report
from gbn_keras.evaluation.report import interval, written_radius
from gbn_keras.evaluation.suites import SUITES
from gbn_keras.evaluation.summary import RecordedExamples
from training.cells import one_line
from training.reporting.attack_table import attack_rows
from training.reporting.confusion import answers_under_attack, confusion

PICTURES_PER_NORM = 9
LONGEST_SIDE = 128


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("training.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "percent": "{:.1%}".format,
        "number": "{:,}".format,
        "counted": lambda count, one, many="": (
            f"{count:,} {one if count == 1 else many or one + 's'}"
        ),
        "roughly": lambda value: np.format_float_positional(value, 2, fractional=False, trim="-"),
    }
    return environment.get_template(name)


def render_page(
    summary: dict[str, Any],
    report: Report,
    examples: RecordedExamples,
    places: np.ndarray,
    files: Sequence[str],
    curves: bytes | None,
    resizing: str | None,
) -> str:
    """`places` are the images' rows in the whole test set. `resizing` tells how they were sized."""
    assert report.test is not None
    names, test, images = summary["class_names"], report.test, examples.evaluation.images
    matrices = {"clean": confusion(test.classified_labels, test.predicted)}
    if report.survives:
        matrices["union"] = confusion(report.labels, answers_under_attack(report))

    def class_name(label: int) -> str:
        if label < 0:
            return "no answer"
        return one_line(names[label]) if label < len(names) else f"class {label}"

    def picture(row: int, norm: str = "clean") -> dict[str, Any]:
        clean = images[row : row + 1].reshape(images.shape)
        shown = {
            "index": places[row],
            "file": one_line(files[row]),
            "label": report.labels[row],
            "prediction": report.predictions[norm][row],
            "clean": _data_uri(clean),
        }
        if norm == "clean":
            return shown
        [attacked] = examples.rows(norm, np.array([row]))
        return shown | {
            "share": report.smallest_radius[norm][row] / report.radii[norm],
            "change": _data_uri(_made_visible(attacked - clean)),
            "attacked": _data_uri(attacked),
        }

    return template("report.html").render(
        report=summary,
        test=test,
        date=datetime.date.today().isoformat(),
        data_name=PurePath(summary["settings"]["data"]).name or summary["settings"]["data"],
        resizing=resizing,
        caveat=SUITES[report.suite].caveat,
        is_cascade=report.is_cascade,
        is_unequal=report.has_unequal_classes,
        balance_caveat=report.balance_caveat,
        guesses=describe_guesses(report.convention),
        attacked=list(report.survives),
        attacks=attack_rows(report.attacks),
        matrices=matrices,
        weakest={n: [picture(row, n) for row in _weakest(report, n)] for n in report.survives},
        wrong=[picture(row) for row in np.flatnonzero(~report.is_correct)[:PICTURES_PER_NORM]],
        curves=curves and _png_uri(curves),
        interval=interval,
        radius=lambda norm: written_radius(norm, report.radii[norm]),
        class_name=class_name,
    )


def _weakest(report: Report, norm: str) -> np.ndarray:
    smallest = report.smallest_radius[norm]
    rows = np.flatnonzero((smallest > 0) & ~report.survives[norm])
    return rows[np.argsort(smallest[rows], kind="stable")][:PICTURES_PER_NORM]


def _made_visible(change: np.ndarray) -> np.ndarray:
    """Around grey. Scaled by its largest value, most of a change would stay unseen."""
    typical = np.quantile(np.abs(change[change != 0]), 0.9) if change.any() else 1
    return (0.5 + change / (2 * typical)).clip(0, 1)


def _data_uri(image: np.ndarray) -> str:
    pixels = (image * 255).round().astype("uint8")
    picture = Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    stream = io.BytesIO()
    picture.save(stream, "png")
    return _png_uri(stream.getvalue())


def _png_uri(content: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"
