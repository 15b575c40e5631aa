"""Times implementations in turn, so that a machine's slow spells fall on all of them."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

Work = Callable[[], Any]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_in_turn(
    name: str,
    ours: dict[str, Work],
    references: dict[str, Work],
    rounds: int,
    warm_references: bool = True,
) -> dict[str, Any]:
    """Each side counts with its fastest entry. The first call compiles, and is kept apart.

    Args:
        warm_references: Whether the references get a first call too. Slow, eager ones need none.

    Returns:
        A row whose `ratio` is the median over the rounds of the reference's time over ours.
    """
    entries = ours | references
    first = {key: seconds(work) for key, work in (entries if warm_references else ours).items()}
    times = [{key: seconds(work) for key, work in entries.items()} for _ in range(rounds)]
    medians = {key: statistics.median(each[key] for each in times) for key in entries}
    us, reference = (min(side, key=medians.__getitem__) for side in (ours, references))
    ratios = [each[reference] / each[us] for each in times]
    print(f"{name}: {medians}", file=sys.stderr, flush=True)
    return {
        "work": name,
        "ours": us,
        "reference": reference,
        "ratio": statistics.median(ratios),
        "spread": [min(ratios), max(ratios)],
        "rounds": rounds,
        "seconds": medians,
        "compile_seconds": max(first[us] - medians[us], 0),
    }
