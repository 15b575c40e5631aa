"""Users' text in the cells of a CSV file, and in the lines of a terminal."""

import csv
import io
import re
from collections.abc import Iterable

# Control characters, line separators, and the bytes of a file's name that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def _as_cell(text: str) -> str:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    lines = []
    for row in rows:
        # The writer quotes a carriage return only if its own line end has one.
        csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(
            _as_cell(cell) if isinstance(cell, str) else cell for cell in row
        )
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def one_line(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
