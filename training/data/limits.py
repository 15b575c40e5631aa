"""Bounds that turn a hostile or mistaken file into a quick refusal."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from gbn_core.errors import InputError

GIB = 2**30

MAX_CLASSES = 100_000
MAX_ARRAY_BYTES = 32 * GIB
MAX_ARCHIVE_BYTES = 256 * GIB
MAX_ARCHIVED_FILE_BYTES = GIB // 4

STREAM_INSTEAD = "Store the images as files in class folders, which are streamed."

_SMALL_BATCH = 64
# As a byte and as a float32, of which scaling to [0, 1] makes a copy.
_BYTES_A_VALUE = 9

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller: the files of the limit and the use, and the entry for what can be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_memory() -> int:
    """The bytes that this process can still take, within its container's limit too."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _CGROUP_FILES:
            continue
        limit, used, reclaimable = _CGROUP_FILES[controller]
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUP_ROOT / controller / group
            # A group may be hidden from a container, or have "max" for its limit.
            with suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                yield room + _cgroup_statistic(folder, reclaimable)


def _cgroup_statistic(folder: Path, name: str) -> int:
    file = folder / "memory.stat"
    lines = file.read_text().splitlines() if file.exists() else []
    return int(dict(map(str.split, lines)).get(name, 0))


def check_memory(image_shape: tuple[int, int, int], count: int) -> None:
    """Refuses a size at which even a small batch of `count` images would fill the memory."""
    batch = min(count, _SMALL_BATCH)
    needed, available = batch * math.prod(image_shape) * _BYTES_A_VALUE, available_memory()
    if needed > available:
        raise InputError(
            f"At {image_shape[0]}x{image_shape[1]}, a batch of {batch} images takes "
            f"{needed / GIB:,.1f} GiB of memory, and {available / GIB:,.1f} GiB are free. "
            "Use a smaller --image-size, or a model that takes smaller images."
        )


def check_bytes(name: str, size: int, limit: int, remedy: str) -> None:
    if size > limit:
        raise InputError(
            f"{name} unpacks to {size / GIB:,.2f} GiB, past the limit of {limit / GIB:g} GiB. "
            f"{remedy}"
        )
