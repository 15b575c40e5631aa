"""Tiny-ImageNet, as its zip or folder. Its test images have no labels, so `val/` stands in."""

import posixpath
from dataclasses import replace

from gbn_core.errors import InputError
from training.data.file_trees import FileTree, naming_damage
from training.data.files import Listing, image_names
from training.data.layouts.reading import NO_LABEL, Part, Reading, data_from_reading
from training.data.request import Request
from training.data.split import Data

_ANNOTATIONS = "val/val_annotations.txt"
_CLASS_LIST = "wnids.txt"


def accepts(request: Request) -> bool:
    return request.tree is not None and _root(request.tree) is not None


def load(request: Request) -> Data:
    tree = request.tree
    assert tree is not None
    train, test = listings(tree)
    parts = [Part("train", train.folder, train), Part("test", test.folder, test)]
    reading = Reading(
        "Tiny-ImageNet",
        [part for part in parts if part.listing.classes],
        otherwise=NO_LABEL,
        label_files=[f"{_root(tree)}{_ANNOTATIONS}"],
    )
    return data_from_reading(replace(request, channels=request.channels or 3), tree, reading)


def listings(tree: FileTree) -> tuple[Listing, Listing]:
    """The training and the test images."""
    root = _root(tree)
    annotations = f"{root}{_ANNOTATIONS}"
    annotated = _read_annotations(tree, annotations)
    train, test = Listing(f"{root}train/"), Listing(f"{root}val/")
    for name in image_names(tree):
        if name.startswith(train.folder):
            class_name, in_class_folder, _ = name.removeprefix(train.folder).partition("/")
            if in_class_folder:
                train.classes[name] = class_name
        elif name.startswith(test.folder):
            # By file name, as a popular script moves these images into class folders.
            if (file_name := posixpath.basename(name)) not in annotated:
                raise InputError(
                    f"{tree.describe(annotations)} has no line for {file_name}. "
                    "Restore it from the original archive."
                )
            test.classes[name] = annotated[file_name]
    if not test.classes:
        raise InputError(
            f"{tree.describe(test.folder)} has no images. Restore it from the original archive."
        )
    return train, test


def _root(tree: FileTree) -> str | None:
    for name in tree.names:
        if f"/{name}".endswith(f"/{_ANNOTATIONS}"):
            return name.removesuffix(_ANNOTATIONS)
    # Read as class folders, a copy without annotations would get one test class, "images".
    for name in tree.names:
        if f"/{name}".endswith(f"/{_CLASS_LIST}"):
            root = name.removesuffix(_CLASS_LIST)
            if any(other.startswith(f"{root}val/images/") for other in tree.names):
                return root
    return None


def _read_annotations(tree: FileTree, name: str) -> dict[str, str]:
    if name not in tree.names:
        raise InputError(
            f"{tree.describe(name)} is missing, and it holds the validation labels. "
            "Restore it from the original archive."
        )
    with naming_damage(tree.describe(name)):
        rows = [line.split() for line in tree.read(name).decode().splitlines()]
    return {row[0]: row[1] for row in rows if len(row) >= 2}
