"""Classes and splits from CSV files of image names and labels."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

from gbn_core.errors import InputError
from training.data.classes import folded, listed, spellings
from training.data.file_trees import FileTree
from training.data.files import Listing
from training.data.layouts.columns import Labels, has_label_column, row_labels, row_roles
from training.data.layouts.image_index import ImageIndex, as_path
from training.data.layouts.names import Role, is_plain_split, role_of
from training.data.layouts.reading import NO_LABEL, Part, Reading
from training.data.layouts.table import Table

_MOST_SKIPPED = 0.01
_FEWEST_PLACEHOLDERS = 5


class _Row(NamedTuple):
    table: str
    cell: str
    labels: Labels
    role: Role | None
    images: list[str]


def read_tables(
    source: str, tree: FileTree, index: ImageIndex, tables: Sequence[Table]
) -> Reading | None:
    """Returns None if no table gives any image a label."""
    reading = Reading("Labels from a CSV", [], otherwise=f"{NO_LABEL}: in no row of a CSV")
    rows = []
    any_titled = any(map(has_label_column, tables))
    for table in tables:
        # Beside a table with a label column, one with other titles holds other facts.
        is_aside = any_titled and table.files.title and not has_label_column(table)
        labelled = [] if is_aside else [row for row in _rows(table, index) if row.labels]
        if labelled:
            reading.label_files.append(table.name)
            rows += _narrowed(tree, labelled)
        else:
            reading.reasons[table.name] = "a CSV with no labels"
    if not rows:
        return None
    reading.otherwise = f"{NO_LABEL}: no label in {_joined(reading.label_files)}"

    def skip(names: list[str], fault: str, remedy: str) -> None:
        if len(names) > _MOST_SKIPPED * len(rows):
            raise InputError(
                f"In {source}, {len(names):,} of the {len(rows):,} rows of "
                f"{_joined(reading.label_files)} name an image {fault}: {listed(names)}. {remedy}"
            )
        reading.leave_out(names, f"an image {fault}")

    skip(
        [row.cell or f"an empty cell ({row.labels[0]})" for row in rows if not row.images],
        "that is not there",
        "Remove those rows, or pass a folder that holds both the CSV and its images.",
    )
    by_image = defaultdict(list)
    for row in rows:
        if row.images:
            by_image[row.images[0]].append(row)
    spelling = spellings([label for row in rows for label in row.labels])
    several = {
        image
        for image, its_rows in by_image.items()
        if len({spelling[label] for row in its_rows for label in row.labels}) > 1
    }
    skip(
        sorted(several),
        "that has more than one label",
        "Give each image one class. If that is a name of several words, join them with `_`.",
    )
    reading.parts = _parts({image: by_image[image] for image in by_image if image not in several})
    _drop_placeholders(reading)
    return reading


def _drop_placeholders(reading: Reading) -> None:
    """Competitions fill the label column of their test images with one value."""
    if not any(part.role == "train" for part in reading.parts):
        return
    for part in [part for part in reading.parts if part.role == "test"]:
        classes = part.listing.classes
        if len(classes) >= _FEWEST_PLACEHOLDERS and len(labels := set(classes.values())) == 1:
            reading.parts.remove(part)
            reading.leave_out(classes, f"{NO_LABEL}: every test row has the label {min(labels)!r}")


def _rows(table: Table, index: ImageIndex) -> list[_Row]:
    labels = row_labels(table)
    if labels is None:
        return []
    path = PurePosixPath(table.name)
    folder = posixpath.dirname(table.name)
    own_role = role_of(path.stem) or (role_of(path.parent.name) if _is_split(folder) else None)
    return [
        _Row(table.name, cell, its_labels, role or own_role, index.find(cell, folder))
        for cell, its_labels, role in zip(table.files.cells, labels, row_roles(table), strict=True)
    ]


def _is_split(folder: str) -> bool:
    return is_plain_split(posixpath.basename(folder))


def _narrowed(tree: FileTree, rows: list[_Row]) -> list[_Row]:
    """Leaves each row one image at most. Names such as 1.png recur in train/ and test/."""
    at_home = {row.role for row in rows if row.role in map(_role_by_folder, row.images)} - {None}
    names_recur = any(len(set(map(_role_by_folder, row.images))) > 1 for row in rows)
    narrowed = []
    for row in rows:
        images = row.images
        is_bare = "/" not in as_path(row.cell)
        if is_bare and (row.role in at_home or (names_recur and row.role is None)):
            images = [
                name for name in images if _role_by_folder(name) in (row.role or "train", None)
            ]
        narrowed.append(row._replace(images=_the_one(tree, row, images)))
    return narrowed


def _the_one(tree: FileTree, row: _Row, images: list[str]) -> list[str]:
    if len(images) < 2:
        return images
    preferences: list[Callable[[str], bool]] = [
        lambda name: as_path(row.cell) in name,
        lambda name: name.startswith(row.table[: row.table.rfind("/") + 1]),
        lambda name: folded(row.labels[0]) in folded(name).split("/")[:-1],
    ]
    for prefers in preferences:
        images = list(filter(prefers, images)) or images
    first, *others = sorted(images, key=len)
    for other in others:
        if tree.read(other) != tree.read(first):
            raise InputError(
                f"{row.cell!r} in {row.table} could be {first} or {other}. "
                "Write the path of each image, with its folder and extension."
            )
    return [first]


def _role_by_folder(image: str) -> Role | None:
    return _folder_role(posixpath.dirname(image))


@cache
def _folder_role(folder: str) -> Role | None:
    return next((role_of(name) for name in folder.split("/") if is_plain_split(name)), None)


def _parts(by_image: dict[str, list[_Row]]) -> list[Part]:
    classes: dict[Role, dict[str, str]] = defaultdict(dict)
    tables: dict[Role, set[str]] = defaultdict(set)
    # The folders that all images share only wrap them.
    shared = _common_folder(list(by_image))
    for image, rows in by_image.items():
        label = rows[0].labels[0]
        above_class = folded(image.removeprefix(shared)).replace(f"{folded(label)}/", "")
        for row in [row for row in rows if row.role] or rows:
            role = row.role or _role_by_folder(above_class) or "train"
            classes[role][image] = label
            tables[role].add(row.table)
    parts = []
    for role, members in classes.items():
        where = _joined(sorted(tables[role]))
        if any(tables[role] & tables[other] for other in tables if other != role):
            where = f"the {role} rows of {where}"
        parts.append(Part(role, where, Listing(_common_folder(list(members)), members)))
    return parts


def _common_folder(names: list[str]) -> str:
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    return "".join(f"{level[0]}/" for level in takewhile(lambda at: len(set(at)) == 1, levels))


def _joined(tables: list[str]) -> str:
    return " and ".join(tables) if len(tables) < 4 else f"{tables[0]} and its like"
