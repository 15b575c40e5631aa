"""Copies a run's model.keras with its weights in float16, which halves a packaged model.

python -m benchmarks.manual.packaging RUN/model.keras gbn_keras/models/packaged/NAME.keras

The copy still computes in float32. Evaluate it, and not the run, for its card.
"""

import argparse
import io
import zipfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from gbn_core.metadata import FILE_NAME, Metadata

WEIGHTS = "model.weights.h5"


def _in_float16(weights: bytes) -> bytes:
    written = io.BytesIO()
    with h5py.File(io.BytesIO(weights)) as source, h5py.File(written, "w") as copy:

        def add(name: str, item: h5py.Group | h5py.Dataset) -> None:
            if isinstance(item, h5py.Group):
                copy.create_group(name).attrs.update(item.attrs)
            else:
                with np.errstate(over="raise"):
                    copy[name] = item[()].astype(
                        "float16" if item.dtype == "float32" else item.dtype
                    )

        source.visititems(add)
    return written.getvalue()


def package(model: Path, packaged: Path, classes: list[str] | None = None) -> None:
    with zipfile.ZipFile(model) as source, zipfile.ZipFile(packaged, "x") as copy:
        for member in source.infolist():
            content = source.read(member)
            if member.filename == WEIGHTS:
                content = _in_float16(content)
            if member.filename == FILE_NAME and classes:
                metadata = Metadata.from_json(content, model)
                content = replace(metadata, class_names=tuple(classes)).to_json().encode()
            copy.writestr(member, content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("packaged", type=Path, help="a new file")
    parser.add_argument("--classes", nargs="+", help="names, if the run's data had only numbers")
    package(**vars(parser.parse_args()))
