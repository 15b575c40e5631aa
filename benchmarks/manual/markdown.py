"""How the manual writes a table of figures."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = (headers, ["---"] * len(headers), *rows)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def percent(*shares: float) -> str:
    """Of their mean."""
    return f"{100 * statistics.fmean(shares):.1f}"
