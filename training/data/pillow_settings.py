"""Changes Pillow's settings only while one of our files is open. It has none for a single call."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from PIL import Image

from gbn_core.pixels import MAX_PIXELS

_lock = threading.Lock()
_open_files = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def allowing_photos() -> Iterator[None]:
    """Of several threads, the first to enter makes the change, and the last undoes it."""
    global _open_files
    with _lock:
        if not _open_files:
            _change_settings()
        _open_files += 1
    try:
        yield
    finally:
        with _lock:
            _open_files -= 1
            if not _open_files:
                _undo.close()


def _change_settings() -> None:
    # Pillow's own limit is below what phone cameras produce.
    _undo.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    # It warns of sizes that we refuse anyway, and of odd metadata that we do not use.
    # `catch_warnings` would also undo what other threads change meanwhile.
    warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$")
    _undo.callback(_remove_filter, warnings.filters, warnings.filters[0])


def _remove_filter(filters: Any, entry: object) -> None:
    with contextlib.suppress(ValueError):  # Another thread may have reset the filters.
        filters.remove(entry)
