"""Whether the labels of a tree come from its folders, its CSV files or both."""

import posixpath
from collections.abc import Sequence

from gbn_core.errors import InputError
from training.data.classes import folded, listed
from training.data.file_trees import FileTree
from training.data.files import image_names
from training.data.layouts.columns import has_label_column
from training.data.layouts.folders import read_folders
from training.data.layouts.image_index import ImageIndex
from training.data.layouts.names import is_batch, means_no_class, words
from training.data.layouts.reading import AmbiguousLayoutError, Reading
from training.data.layouts.table import TABLE_SUFFIXES, Table, read_table
from training.data.layouts.tables import read_tables
from training.data.request import Request

_BULK = 0.8
_ANSWER_WORDS = {"submission", "submissions", "samplesubmission", "predictions", "preds"}


def read_layout(request: Request, tree: FileTree) -> Reading:
    names = sorted(name for name in tree.names if name.lower().endswith(TABLE_SUFFIXES))
    answers = [name for name in names if _ANSWER_WORDS & set(words(posixpath.basename(name)))]
    reading = _from_folders_or(request, tree, [name for name in names if name not in answers])
    reasons = dict.fromkeys(names, "a CSV that is not used for labels")
    reasons |= dict.fromkeys(answers, "a CSV of predictions, not of labels")
    reading.reasons = reasons | reading.reasons
    return reading


def read_labels(source: str, tree: FileTree, names: Sequence[str]) -> Reading | None:
    """From these CSV files alone."""
    index = ImageIndex(image_names(tree))
    tables = [table for name in names if (table := _table(tree, index, name))]
    return read_tables(source, tree, index, tables)


def _from_folders_or(request: Request, tree: FileTree, names: list[str]) -> Reading:
    if not names or not image_names(tree):
        return read_folders(request, tree)
    try:
        folders = read_folders(request, tree)
    except InputError:
        if from_tables := read_labels(request.source, tree, names):
            return from_tables
        raise
    classes = set(folders.classes().values())
    if len(classes) < 2 or all(is_batch(name) or means_no_class(name) for name in classes):
        return read_labels(request.source, tree, names) or folders

    # Beside real class folders, a CSV must say that it holds labels.
    index = ImageIndex(image_names(tree))
    tables = [table for name in names if (table := _titled_table(tree, index, name))]
    try:
        from_tables = read_tables(request.source, tree, index, tables)
    except InputError as error:
        raise InputError(f"{error} To go by the class folders, move the CSV away.") from error
    return _reconciled(request.source, folders, from_tables) if from_tables else folders


def _table(tree: FileTree, index: ImageIndex, name: str) -> Table | None:
    folder = posixpath.dirname(name)
    return read_table(name, tree.read(name), lambda cell: bool(index.find(cell, folder)))


def _titled_table(tree: FileTree, index: ImageIndex, name: str) -> Table | None:
    try:
        table = _table(tree, index, name)
    except InputError:
        return None
    if table is None or not has_label_column(table):
        return None
    folder = posixpath.dirname(name)
    found = sum(bool(index.find(cell, folder)) for cell in table.files.cells)
    # Otherwise it is left from before the images were sorted, renamed or thinned out.
    return table if 2 * found > len(table.lines) else None


def _reconciled(source: str, folders: Reading, tables: Reading) -> Reading:
    by_folder, by_table = folders.classes(), tables.classes()
    pairs = {
        (folded(by_folder[name]), folded(by_table[name])) for name in by_folder.keys() & by_table
    }
    # One folder of all the labelled images, beside others that are no part of the data set.
    around_tables = {folder for name in tables.label_files for folder in folded(name).split("/")}
    is_the_bulk = len(dict(pairs)) == 1 < len(pairs) and len(by_table) > _BULK * len(by_folder)
    if is_the_bulk and around_tables.isdisjoint(dict(pairs)):
        return tables
    as_folder = {label: folder for folder, label in pairs}
    folder_names = set(map(folded, by_folder.values()))
    is_renamed = any(label in folder_names and label != folder for folder, label in pairs)
    if is_renamed or not len(pairs) == len(as_folder) == len(dict(pairs)):
        raise AmbiguousLayoutError(
            source,
            f"the classes are the folders {listed(sorted(set(by_folder.values())))}",
            f"they are the labels in {listed(tables.label_files)}, which differ from those",
            "Pass the CSV itself to use its labels, or move it away to use the folders.",
        )
    has_splits = len(tables.parts) > len(folders.parts) == 1
    if has_splits and by_folder.keys() <= by_table.keys() | tables.reasons.keys():
        return tables
    # As for a flat test/ with its own CSV, beside the class folders of train/.
    roles = {part.role for part in folders.parts}
    for part in tables.parts:
        classes = part.listing.classes
        if part.role not in roles and by_folder.keys().isdisjoint(classes):
            for name, label in classes.items():
                classes[name] = as_folder.get(folded(label), label)
            folders.parts.append(part)
            folders.kind, folders.label_files = "Class folders and a CSV", tables.label_files
            folders.reasons |= tables.reasons
    return folders
