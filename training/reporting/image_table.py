"""`images.csv`: the record, a row for each image."""

from collections.abc import Sequence

import numpy as np

from gbn_keras import Report
from gbn_keras.evaluation.state import Evaluation
from training.cells import csv_text


def image_table(
    report: Report,
    evaluation: Evaluation,
    rows: np.ndarray,
    files: Sequence[str],
    class_names: Sequence[str],
) -> str:
    """`rows` are the images' places in the whole test set."""
    labels = report.labels.tolist()
    columns = {
        "index": rows.tolist(),
        "file": files,
        "label": labels,
        "class": [class_names[n] if n < len(class_names) else n for n in labels],
        "predicted": report.predictions["clean"].tolist(),
    }
    for norm, survives in report.survives.items():
        tried, passes = evaluation.record.spending(evaluation.space(norm), len(labels))
        columns |= {
            f"{norm}_survives": survives.astype(int).tolist(),
            f"{norm}_smallest": report.smallest_radius[norm].tolist(),
            f"{norm}_attack": np.where(report.is_correct, evaluation.smallest(norm).attacks, ""),
            f"{norm}_tried": map(" ".join, tried),
            f"{norm}_passes": passes.round().astype(int).tolist(),
        }
    columns |= {f"{n}_certified": each.tolist() for n, each in report.certified_radius.items()}
    return csv_text([list(columns), *zip(*columns.values(), strict=True)])
