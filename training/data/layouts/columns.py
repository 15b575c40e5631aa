"""Which columns of a CSV hold the label and the split, and what they say of each row."""

import re

from gbn_core.errors import InputError
from training.data.layouts.names import Role, is_plain_split, role_of, words
from training.data.layouts.table import Column, Table

_LABEL_TITLE = re.compile(
    r"(true |image )?(labels?|class(es)?|category|target|ground truth) ?(id|idx|index|name)?"
)
_SPLIT_TITLE = re.compile(r"(data ?)?(split|set)|subset|partition|usage|phase|stage|mode")
_FLAG_TITLE = re.compile(r"is (train|training|test|val|valid|validation)( img| image)?")
_INCIDENTAL_TITLE = re.compile(r"width|height|k?fold|index|id|unnamed \d+|url|license|licence")
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_BLANKS = ("", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "\\N", "?", "-")
_FEWEST_ROWS_TO_JUDGE = 20

Labels = tuple[str, ...]


def has_label_column(table: Table) -> bool:
    """Whether a title says so."""
    return any(_is_titled(column, _LABEL_TITLE) for column in table.others)


def row_roles(table: Table) -> list[Role | None]:
    column = _split_column(table)
    if column is None:
        return [None] * len(table.lines)
    roles: dict[str, Role | None] = {cell: role_of(cell) for cell in set(column.cells)}
    if _is_titled(column, _FLAG_TITLE):
        named = role_of(column.title)
        other: Role = "test" if named == "train" else "train"
        roles = {
            cell: named if _FLAGS[cell.lower()] else other
            for cell in roles
            if cell.lower() in _FLAGS
        }
    for line, cell, file in zip(table.lines, column.cells, table.files.cells, strict=True):
        if file and not roles.get(cell):
            raise InputError(
                f"Line {line} of {table.name} has {cell!r} under {column}, which names no split. "
                "Write train, val or test in a column named split, or remove the column."
            )
    return [roles.get(cell) for cell in column.cells]


def row_labels(table: Table) -> list[Labels] | None:
    """Every label of each row, or None if the table has no labels at all."""
    split = _split_column(table)
    columns = [
        Column(column.title, column.number, _labels(column.cells))
        for column in table.others
        if column is not split
    ]
    columns = [column for column in columns if any(column.cells)]
    titled = [column for column in columns if _is_titled(column, _LABEL_TITLE)]
    columns = [column for column in columns if not _is_incidental(column)]
    if not titled and _is_one_hot(table, columns):
        rows = zip(*(column.cells for column in columns), strict=True)
        return [
            tuple(column.title for column, cell in zip(columns, row, strict=True) if cell == "1")
            for row in rows
        ]
    repeating = [column for column in columns if len(set(column.cells)) < len(column.cells)]
    if not (candidates := titled or repeating or columns):
        return None
    column = _the_label_column(table, candidates)
    _check_classes(table, column)
    single = set(column.cells)
    labels = {cell: _separated(cell, single) for cell in single}
    return [labels[cell] for cell in column.cells]


def _is_titled(column: Column, pattern: re.Pattern[str]) -> bool:
    return pattern.fullmatch(" ".join(words(column.title))) is not None


def _split_column(table: Table) -> Column | None:
    for column in table.others:
        values = set(column.cells) - {""}
        roles = set(map(role_of, values))
        if (
            _is_titled(column, _FLAG_TITLE)
            or (values and words(column.title) in (["split"], ["partition"]))
            or (_is_titled(column, _SPLIT_TITLE) and any(map(is_plain_split, values)))
            or (len(roles) > 1 and "train" in roles and all(map(is_plain_split, values)))
        ):
            return column
    return None


def _labels(cells: list[str]) -> list[str]:
    """-1 marks a row without a label, unless it is the other class of 1."""
    labels = list(map(_label, cells))
    is_signed = set(labels) - {""} == {"-1", "1"}
    return labels if is_signed else ["" if label == "-1" else label for label in labels]


def _label(cell: str) -> str:
    """pandas writes whole numbers as `1.0` once a column has a gap."""
    return "" if cell in _BLANKS else re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def _is_incidental(column: Column) -> bool:
    is_row_number = not column.title and column.number == 1 and column.cells[:3] == ["0", "1", "2"]
    is_unique = len(set(column.cells)) == len(column.cells)
    return _is_titled(column, _INCIDENTAL_TITLE) or (is_row_number and is_unique)


def _is_one_hot(table: Table, columns: list[Column]) -> bool:
    # Roboflow lists only the classes that a split has, which may be one.
    fewest = 1 if table.name.endswith("_classes.csv") else 2
    return len(columns) >= fewest and all(
        column.title and set(column.cells) <= {"0", "1", ""} for column in columns
    )


def _the_label_column(table: Table, candidates: list[Column]) -> Column:
    """Columns that agree, as a number and a name do, are one. The names are then used."""
    combinations = len(set(zip(*(column.cells for column in candidates), strict=True)))
    if any(len(set(column.cells)) != combinations for column in candidates):
        raise InputError(
            f"In {table.name}, the labels could be {' or '.join(map(str, candidates[:8]))}. "
            "Title the right column `label`, and rename or remove any other with a title like it."
        )
    return min(candidates, key=lambda column: all(map(str.isdecimal, filter(None, column.cells))))


def _check_classes(table: Table, column: Column) -> None:
    for line, cell in zip(table.lines, column.cells, strict=True):
        if re.search(r"[\x00-\x08\n-\x1f]", cell):
            raise InputError(
                f"The label that ends on line {line} of {table.name} spans several lines or "
                "has a control character. Close its quotes, or type it again."
            )
    values = set(column.cells) - {""}
    is_measure = any(re.fullmatch(r"-?\d*[.,]\d{3,}", cell) for cell in values)
    is_unique = len(values) == len(column.cells) >= _FEWEST_ROWS_TO_JUDGE
    if is_measure or (is_unique and not _is_titled(column, _LABEL_TITLE)):
        raise InputError(
            f"In {table.name}, {column} has values such as {min(values)!r}, which are not classes. "
            "Add a column titled `label` with the class of each image."
        )


def _separated(cell: str, single: set[str]) -> Labels:
    """A space or a comma separates labels only if each part is a label of its own elsewhere."""
    is_list = cell.startswith("[") and cell.endswith("]")
    if is_list or "|" in cell:
        parts = (part.strip(" '\"") for part in re.split("[|,]", cell.strip("[]")))
        return tuple(filter(None, parts))
    for separators in r"\s*[;,]\s*", r"\s+":
        if len(pieces := re.split(separators, cell)) > 1 and single.issuperset(pieces):
            return tuple(filter(None, pieces))
    return (cell,) if cell else ()
