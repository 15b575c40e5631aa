"""Bounds that turn a hostile or mistaken file into a quick refusal."""

from gbn_core.errors import InputError

GIB = 2**30

MAX_PIXELS = 256_000_000
MAX_CLASSES = 100_000
MAX_ARRAY_BYTES = 32 * GIB
MAX_ARCHIVE_BYTES = 256 * GIB
MAX_ARCHIVED_FILE_BYTES = GIB // 4

STREAM_INSTEAD = "Store the images as files in class folders, which are streamed."


def check_pixels(name: str, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(
            f"{name} is {height}x{width}, past the limit of {MAX_PIXELS:,} pixels an image. "
            "Scale it down."
        )


def check_bytes(name: str, size: int, limit: int, remedy: str) -> None:
    if size > limit:
        raise InputError(
            f"{name} unpacks to {size / GIB:,.2f} GiB, past the limit of {limit / GIB:g} GiB. "
            f"{remedy}"
        )
