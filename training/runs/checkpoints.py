"""A run's whole state as one `.npz` file, written atomically and checked when read."""

import dataclasses
import io
import json
import sys
import zipfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gbn_cli.commands import Failure
from gbn_core.destination import replacing
from gbn_core.errors import InputError
from gbn_core.migrations import current_checkpoint, require_known_format
from gbn_keras import AdversarialModel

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


def _keyed_parts(model: AdversarialModel) -> dict[str, dict[str, Any]]:
    """The variables of each part of the model's state, by their keys in a checkpoint."""
    of_optimizers = {
        id(each) for each in (*model.optimizer.variables, *model.memory.optimizer_variables())
    }
    parts: dict[str, dict[str, Any]] = {}
    counts = Counter[str]()
    for part, variables in model.training_state().items():
        parts[part] = {}
        for variable in variables:
            # "momentum/3" is the fourth weight's. The rest of its name varies with the process.
            is_named = id(variable) in of_optimizers
            kind = f"{part}/{variable.name.rpartition('_')[2]}" if is_named else part
            parts[part][f"{kind}/{counts[kind]}"] = variable
            counts[kind] += 1
    return parts


def _variables(model: AdversarialModel) -> dict[str, Any]:
    return {key: each for part in _keyed_parts(model).values() for key, each in part.items()}


def snapshot(model: AdversarialModel) -> dict[str, np.ndarray]:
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
    # A checksum is compared only at a member's end, which NumPy misses after a damaged header.
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        arrays = {
            name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
            for name in archive.namelist()
        }
    header = json.loads(arrays.pop("header").item())
    if header["format"] <= FORMAT and header.pop("arrays") != sorted(arrays):
        raise ValueError("missing arrays")
    return arrays, header


def restore(model: AdversarialModel, content: bytes) -> Position:
    arrays, header = _unpack(content)
    keys = {part: list(variables) for part, variables in _keyed_parts(model).items()}
    assign(model, current_checkpoint(arrays, header.pop("format"), keys))
    return Position(**header)


def assign(model: AdversarialModel, arrays: Mapping[str, np.ndarray | None]) -> None:
    """A variable whose array is None keeps its value."""
    variables = _variables(model)
    given = {key: array for key, array in arrays.items() if array is not None}
    if variables.keys() != arrays.keys() or any(
        tuple(variables[key].shape) != array.shape for key, array in given.items()
    ):
        raise InputError(
            "The checkpoint does not fit the model: the data's classes, its image size or the "
            "starting model have changed. Put them back, or choose another --out."
        )
    for key, array in given.items():
        variables[key].assign(array)
