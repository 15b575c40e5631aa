"""An `.npz` file with `x_train`, `y_train`, `x_test` and `y_test`."""

import math
import zipfile

import numpy as np

from gbn_core.errors import InputError
from training.data.arrays import Arrays, data_from_arrays
from training.data.file_trees import naming_damage, open_zip
from training.data.limits import MAX_ARRAY_BYTES, STREAM_INSTEAD, check_bytes
from training.data.request import Request
from training.data.split import Data

_TRAIN_KEYS = ["x_train", "y_train"]
_TEST_KEYS = ["x_test", "y_test"]


def accepts(request: Request) -> bool:
    return request.path.suffix.lower() == ".npz" and request.path.is_file()


def load(request: Request) -> Data:
    source = request.source
    keys = [*_TRAIN_KEYS, *_TEST_KEYS] if request.need_train else _TEST_KEYS
    with open_zip(request.path) as archive:
        _check_keys(archive, keys, source)
        unpacked = sum(_declared_bytes(archive, key, source) for key in keys)
        check_bytes(source, unpacked, MAX_ARRAY_BYTES, STREAM_INSTEAD)
        arrays = {key: _read(archive, key, source) for key in keys}
        stored = {name.removesuffix(".npy") for name in archive.namelist()}
    train = Arrays(arrays["x_train"], arrays["y_train"]) if request.need_train else None
    unused = stored.difference(_TRAIN_KEYS, _TEST_KEYS)
    return data_from_arrays(
        request,
        train,
        Arrays(arrays["x_test"], arrays["y_test"]),
        layout="Arrays, with their own test split.",
        left_out=dict.fromkeys(unused, "an array other than x_train, y_train, x_test and y_test"),
    )


def _check_keys(archive: zipfile.ZipFile, keys: list[str], source: str) -> None:
    present = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if missing := [key for key in keys if key not in present]:
        raise InputError(
            f"{source} lacks {', '.join(missing)}; it has {', '.join(present) or 'no arrays'}. "
            f"Write it with `numpy.savez(file, {', '.join(f'{key}=...' for key in keys)})`."
        )


def _declared_bytes(archive: zipfile.ZipFile, key: str, source: str) -> int:
    """Reads the header alone, since NumPy allocates whatever that asks for."""
    with naming_damage(f"{key} in {source}"), archive.open(f"{key}.npy") as member:
        if np.lib.format.read_magic(member) != (1, 0):
            raise ValueError("its header is not that of a plain array")
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
    if dtype.hasobject:
        raise InputError(
            f"{key} in {source} is an array of Python objects, and loading those could run code. "
            "Store numbers in one array, or images of mixed sizes as files in class folders."
        )
    return abs(math.prod(shape)) * dtype.itemsize


def _read(archive: zipfile.ZipFile, key: str, source: str) -> np.ndarray:
    try:
        with naming_damage(f"{key} in {source}"), archive.open(f"{key}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    except MemoryError as error:
        raise InputError(f"{key} in {source} does not fit in memory. {STREAM_INSTEAD}") from error
