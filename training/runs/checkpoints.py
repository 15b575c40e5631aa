"""A run's whole state as one `.npz` file, written atomically and checked when read."""

import dataclasses
import io
import json
import sys
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gbn_core.commands import Failure
from gbn_core.destination import replacing
from gbn_core.errors import InputError
from training.formats import require_known_format

FORMAT = 2
KEPT = 3


@dataclass
class Position:
    """What a checkpoint holds besides variables."""

    data_digest: str
    epoch: int = 0  # finished epochs
    batch: int = 0  # finished batches of the next one
    seconds: float = 0.0  # spent on it
    history: list[dict[str, float]] = field(default_factory=list)


def _variables(model: Any, version: int = FORMAT) -> dict[str, Any]:
    """By their keys in a file of that format. Format 1 numbered the optimizers' too."""
    parts = ("classifier", "optimizer", "clock", "memory", "average", "best", "guard", "gate_tally")
    groups = {name: getattr(model, name) for name in parts if getattr(model, name) is not None}
    groups |= {f"metric-{metric.name}": metric for metric in model.metrics}
    named = {id(each) for each in (*model.optimizer.variables, *model.memory.optimizer_variables())}
    variables, counts = {}, Counter[str]()
    for name, group in groups.items():
        for variable in group.variables:
            # "momentum/3" is the fourth weight's. The rest of its name varies with the process.
            is_named = version > 1 and id(variable) in named
            kind = f"{name}/{variable.name.rpartition('_')[2]}" if is_named else name
            variables[f"{kind}/{counts[kind]}"] = variable
            counts[kind] += 1
    return variables


def snapshot(model: Any) -> dict[str, np.ndarray]:
    """On several machines all must call this together, as reading a metric sums over them."""
    return {name: np.asarray(variable.numpy()) for name, variable in _variables(model).items()}


def write(folder: Path, arrays: dict[str, np.ndarray], position: Position) -> None:
    folder.mkdir(exist_ok=True)
    header = json.dumps(
        {"format": FORMAT, "arrays": sorted(arrays), **dataclasses.asdict(position)}
    )
    with replacing(folder / f"epoch-{position.epoch:05}-batch-{position.batch:08}.npz") as stream:
        np.savez(stream, header=np.array(header), **arrays)  # type: ignore[arg-type]
    for path in sorted(folder.glob("epoch-*.npz"))[:-KEPT]:
        path.unlink()


def exist(folder: Path) -> bool:
    return any(folder.glob("epoch-*.npz"))


def newest_intact(folder: Path) -> bytes:
    """The newest checkpoint that passes its checksums; empty if the run has none yet."""
    paths = sorted(folder.glob("epoch-*.npz"), reverse=True)
    for number, path in enumerate(paths):
        content = path.read_bytes()
        try:
            _, header = _unpack(content)
        except Exception:  # A flipped bit can fail in the zip, the array header or the JSON.
            print(
                f"Warning: the checkpoint {path} is damaged; trying the one before.",
                file=sys.stderr,
            )
            continue
        require_known_format(path, header["format"], FORMAT)
        for damaged in paths[:number]:
            damaged.replace(damaged.with_suffix(".damaged"))
        return content
    if paths:
        raise Failure(
            f"Every checkpoint in {folder} is damaged. Restore one from a backup, or remove them "
            "to train again from the start."
        )
    return b""


def _unpack(content: bytes) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if zipfile.ZipFile(io.BytesIO(content)).testzip():
        raise ValueError("wrong checksum")
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("header").item())
    if header["format"] <= FORMAT and header.pop("arrays") != sorted(arrays):
        raise ValueError("missing arrays")
    return arrays, header


def restore(model: Any, content: bytes) -> Position:
    arrays, header = _unpack(content)
    assign(model, arrays, header.pop("format"))
    return Position(**header)


def assign(model: Any, arrays: dict[str, np.ndarray], version: int = FORMAT) -> None:
    # Older checkpoints lack these, which then count from here.
    newer = [
        *(model.gate_tally.variables if model.gate_tally is not None else ()),
        *(model.guard.newer_variables() if model.guard is not None else ()),
    ]
    variables = {
        name: variable
        for name, variable in _variables(model, version).items()
        if name in arrays or not any(variable is each for each in newer)
    }
    shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    if shapes != {name: array.shape for name, array in arrays.items()}:
        raise InputError(
            "The checkpoint does not fit the model: the data's classes, its image size or the "
            "starting model have changed. Put them back, or choose another --out."
        )
    for name, variable in variables.items():
        variable.assign(arrays[name])
