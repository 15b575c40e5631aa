"""A folder or zip of IDX files, gzipped or not, as MNIST and its look-alikes are published."""

import gzip
import math
import re
from pathlib import Path

import numpy as np

from gbn_core.errors import InputError
from training.data.arrays import Arrays, data_from_arrays
from training.data.file_trees import FileTree, naming_damage
from training.data.limits import MAX_ARRAY_BYTES, STREAM_INSTEAD, check_bytes
from training.data.request import Request
from training.data.split import Data

_NAME = re.compile(
    r"(?:^|[/_-])(?P<split>train|t10k|test)[_-](?P<kind>images|labels)[._-]idx\d[._-]ubyte(\.gz)?$",
    re.IGNORECASE,
)
_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES_MAGIC = b"\0\0\x08"
_BLOCK_BYTES = 2**22


def accepts(request: Request) -> bool:
    return request.tree is not None and any(map(_NAME.search, request.tree.names))


def load(request: Request) -> Data:
    tree = request.tree
    assert tree is not None
    copies: dict[tuple[str, str], list[str]] = {}
    left_out = {}
    for name in sorted(tree.names):
        if match := _NAME.search(name):
            split = "train" if match["split"].lower() == "train" else "test"
            copies.setdefault((split, match["kind"].lower()), []).append(name)
        else:
            left_out[name] = "not an IDX file of images or labels"

    def array(split: str, kind: str) -> np.ndarray:
        if (split, kind) not in copies:
            stem = "t10k" if split == "test" else split
            raise InputError(
                f"{request.source} has IDX files, but none of {split} {kind}. "
                f"Add {stem}-{kind}-idx{3 if kind == 'images' else 1}-ubyte, gzipped or not."
            )
        first, *others = copies[split, kind]
        values = _read(tree, first)
        for other in others:
            if not np.array_equal(values, _read(tree, other)):
                raise InputError(
                    f"{request.source} has two different sets of {split} {kind}: {first} and "
                    f"{other}. Pass a folder that holds one data set."
                )
            left_out[other] = f"a copy of {first}"
        is_stored_by_column = values.ndim == 3 and "emnist" in Path(first).name.lower()
        return values.swapaxes(1, 2) if is_stored_by_column else values

    def arrays(split: str) -> Arrays:
        return Arrays(array(split, "images"), array(split, "labels"))

    train = arrays("train") if request.need_train else None
    test = arrays("test")
    layout = "IDX files of images and labels, with their own test split."
    return data_from_arrays(request, train, test, layout=layout, left_out=left_out)


def _read(tree: FileTree, name: str) -> np.ndarray:
    with naming_damage(tree.describe(name)):
        file = tree.file(name)
        with file.open("rb") if isinstance(file, Path) else file as stored:
            # By content, since browsers unpack a download and keep its name.
            is_gzipped = stored.read(2) == _GZIP_MAGIC
            stored.seek(0)
            stream = gzip.GzipFile(fileobj=stored) if is_gzipped else stored
            header = stream.read(4)
            if len(header) < 4 or header[:3] != _UNSIGNED_BYTES_MAGIC:
                raise ValueError("its header is not that of an IDX file of bytes")
            shape = np.frombuffer(stream.read(4 * header[3]), ">u4", header[3]).tolist()
            size = math.prod(shape)
            check_bytes(tree.describe(name), size, MAX_ARRAY_BYTES, STREAM_INSTEAD)
            content = bytearray()
            while len(content) <= size and (block := stream.read(_BLOCK_BYTES)):
                content += block
            if len(content) != size:
                raise ValueError(f"its length does not fit its shape, {tuple(shape)}")
    return np.frombuffer(content, np.uint8).reshape(shape)
