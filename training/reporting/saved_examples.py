"""`adversarial.npz`, written a few images at a time."""

import functools
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from gbn_core.destination import replacing
from gbn_keras import Report
from gbn_keras.evaluation.summary import RecordedExamples


def save_examples(
    path: Path, report: Report, examples: RecordedExamples, index: np.ndarray | None
) -> None:
    """`index` has the images' rows in the whole test set, unless they are its first."""
    images = examples.evaluation.images
    large = {"images": images.__getitem__}
    large |= {norm: functools.partial(examples.rows, norm) for norm in examples}
    small = {"labels": report.labels} | ({} if index is None else {"index": index})
    small |= {f"{norm}_broken": ~alive for norm, alive in report.survives.items()}
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(images), *images.shape)}
    with replacing(path) as stream, zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, read in large.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                for rows in images.chunks():
                    member.write(read(rows).astype("<f4").tobytes())
        for name, array in small.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)
