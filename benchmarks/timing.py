"""Times contenders in turn, so that a machine's slow spells fall on all of them."""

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


def race(
    name: str, ours: dict[str, Work], peers: dict[str, Work], rounds: int, warm_peers: bool = True
) -> dict[str, Any]:
    """Each side counts with its fastest contender. The first call compiles, and is kept apart.

    Args:
        warm_peers: Whether the peers get a first call too. Slow, eager ones need none.

    Returns:
        A row whose `ratio` is the median over the rounds of the peer's time over ours.
    """
    contenders = ours | peers
    first = {key: seconds(work) for key, work in (contenders if warm_peers else ours).items()}
    times = [{key: seconds(work) for key, work in contenders.items()} for _ in range(rounds)]
    medians = {key: statistics.median(each[key] for each in times) for key in contenders}
    us, peer = (min(side, key=medians.__getitem__) for side in (ours, peers))
    ratios = [each[peer] / each[us] for each in times]
    print(f"{name}: {medians}", file=sys.stderr, flush=True)
    return {
        "work": name,
        "ours": us,
        "peer": peer,
        "ratio": statistics.median(ratios),
        "spread": [min(ratios), max(ratios)],
        "rounds": rounds,
        "seconds": medians,
        "compile_seconds": max(first[us] - medians[us], 0),
    }
