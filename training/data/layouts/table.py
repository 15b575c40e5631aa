"""The header and rows of a CSV that names images."""

import csv
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from gbn_core.errors import InputError
from training.data.layouts.image_index import has_image_suffix
from training.data.layouts.names import words

TABLE_SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",;\t|"
_ROWS_SAMPLED = 500
_FILE_WORDS = {"file", "filename", "fname", "path", "filepath", "image", "img", "id"}
_OTHER_NUMBERS = {"class", "label", "category", "epoch", "step"}
_PANDAS_HEADER = ["0", "1"]

_Row = tuple[int, list[str]]


@dataclass
class Column:
    """A CSV with no header has columns with no `title`."""

    title: str
    number: int
    cells: list[str]

    def __str__(self) -> str:
        return repr(self.title) if self.title else f"column {self.number}"


@dataclass
class Table:
    """`lines` has the line number of each row."""

    name: str
    lines: list[int]
    files: Column
    others: list[Column]


def read_table(name: str, content: bytes, is_image: Callable[[str], bool]) -> Table | None:
    """Returns None if no column names images. `is_image` tells an id with no extension."""

    def names_image(cell: str) -> bool:
        return has_image_suffix(cell) or (bool(cell) and is_image(cell))

    def rows_with_images(delimiter: str) -> int:
        sample = islice(_rows(name, text, delimiter), _ROWS_SAMPLED)
        return sum(len(cells) > 1 and any(map(names_image, cells)) for _, cells in sample)

    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{name} is not UTF-8 text. Save it again as "CSV UTF-8".') from error
    rows = list(_rows(name, text, max(_DELIMITERS, key=rows_with_images)))
    width = max((len(cells) for _, cells in rows), default=0)
    rows = [(line, cells + [""] * (width - len(cells))) for line, cells in rows]
    position = _file_position([cells for _, cells in rows[:_ROWS_SAMPLED]], names_image)
    if position is None:
        return None

    has_suffixes = 2 * sum(has_image_suffix(cells[position]) for _, cells in rows) > len(rows)
    header, rows = _header_and_body(
        rows, position, has_image_suffix if has_suffixes else names_image
    )
    if any(header):
        _check_width(name, header, rows)
    columns = [
        Column(title, index + 1, [cells[index] for _, cells in rows])
        for index, title in enumerate(header)
    ]
    files = columns.pop(position)
    return Table(name, [line for line, _ in rows], files, columns)


def _rows(name: str, text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip().strip("\ufeff") for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise InputError(
            f"Cannot read line {reader.line_num} of {name} ({error}). Check its quotes."
        ) from error


def _file_position(rows: list[list[str]], names_image: Callable[[str], bool]) -> int | None:
    """Row numbers and labels may match files such as 1.png too, so extensions and titles count."""
    scores = {}
    for position, cells in enumerate(zip(*rows, strict=True)):
        found = set(filter(names_image, cells))
        has_suffix = any(map(has_image_suffix, found))
        counts_others = not _OTHER_NUMBERS.isdisjoint(words(cells[0]))
        if has_suffix or (2 * len(found) >= len(set(cells)) and not counts_others):
            is_titled = not _FILE_WORDS.isdisjoint(words(cells[0]))
            is_whole = 2 * len(found) >= len(cells) - 1
            scores[position] = is_whole, has_suffix, is_titled, len(found)
    return max(scores, key=scores.__getitem__, default=None)


def _header_and_body(
    rows: list[_Row], position: int, names_image: Callable[[str], bool]
) -> tuple[list[str], list[_Row]]:
    """The header is the fullest row above the first image. Titles and comments may precede it."""
    first = next(index for index, (_, cells) in enumerate(rows) if names_image(cells[position]))
    seen = {cell for _, cells in rows[first:] if names_image(cells[position]) for cell in cells}
    # A row whose labels all recur below is a row of data whose image is missing.
    above = [
        index
        for index, (_, cells) in enumerate(rows[:first])
        if _is_titled(rows[index])
        or not seen.issuperset(filter(None, cells[:position] + cells[position + 1 :]))
    ]
    if not above:
        body = [row for row in rows[:first] if all(row[1]) and row[1] != _PANDAS_HEADER]
        body += rows[first:]
        return [""] * len(rows[0][1]), body
    start = max(above, key=lambda index: (sum(map(bool, rows[index][1])), _is_titled(rows[index])))
    header = rows[start][1]
    return header, [row for row in rows[start + 1 :] if row[1] != header]


def _is_titled(row: _Row) -> bool:
    return any(_FILE_WORDS.intersection(words(cell)) for cell in row[1])


def _check_width(name: str, header: list[str], rows: list[_Row]) -> None:
    width = 1 + max(index for index, title in enumerate(header) if title)
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"Line {line} of {name} has more cells than the header. Give each image one "
                "label, and put quotes round a name that holds a comma."
            )
