"""Work on many image files, on every core, with a progress bar."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from training.data.limits import GIB, available_memory

Item = TypeVar("Item")
Result = TypeVar("Result")

# Enough for a thread to hold a 24-megapixel image in its several forms.
_BYTES_A_THREAD = GIB // 2
_LARGEST_CHUNK = 32
_LEAST_CHUNKS_A_THREAD = 50


def in_threads(work: Callable[[Item], Result], items: Sequence[Item], title: str) -> list[Result]:
    """Returns the results in the order of `items`."""
    if not items:
        return []
    threads = max(1, min(_cores(), available_memory() // _BYTES_A_THREAD))
    step = max(1, min(_LARGEST_CHUNK, len(items) // (threads * _LEAST_CHUNKS_A_THREAD)))
    chunks = (items[start : start + step] for start in range(0, len(items), step))
    results: list[Result] = []
    pool = ThreadPoolExecutor(threads)
    try:
        with tqdm(desc=title, total=len(items), delay=2, leave=False, disable=None) as bar:
            for done in pool.map(lambda chunk: [work(item) for item in chunk], chunks):
                results += done
                bar.update(len(done))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
