"""A data set from image files, which are decoded as they are first needed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from gbn_core.errors import InputError
from training.data.cache import PixelCache
from training.data.classes import number_classes, sorted_names
from training.data.decoding import IMAGE_SUFFIXES, decode
from training.data.file_trees import FileTree
from training.data.ordering import choose_test, composed, name_hashes
from training.data.request import Request
from training.data.split import Data, ImageShape, Split
from training.data.survey import survey


@dataclass
class Listing:
    """The files of one split, all under `folder`, and each one's class."""

    folder: str
    classes: dict[str, str] = field(default_factory=dict)


def image_names(tree: FileTree) -> list[str]:
    return [name for name in tree.names if name.lower().endswith(IMAGE_SUFFIXES)]


def data_from_files(
    request: Request,
    tree: FileTree,
    train: Listing,
    test: Listing,
    *,
    layout: str = "",
    left_out: Mapping[str, str] | None = None,
) -> Data:
    """If `test` is empty, a part of `train` becomes the test split."""
    folders = {*train.classes.values(), *test.classes.values()}
    found = sorted_names(map(composed, folders))
    class_names, numbers = number_classes(request, found)
    label_by_name = dict(zip(found, numbers, strict=True))
    label_by_folder = {folder: label_by_name[composed(folder)] for folder in folders}

    train_names, train_labels, hashes = _in_hash_order(train, label_by_folder)
    test_names, test_labels, _ = _in_hash_order(test, label_by_folder)
    if train.classes and not test.classes:
        is_test = choose_test(hashes, train_labels)
        test_names, test_labels = train_names[is_test], train_labels[is_test]
        train_names, train_labels = train_names[~is_test], train_labels[~is_test]
    if not len(test_names):
        raise InputError(
            f"{request.source} has too few images to set any aside for testing. "
            "Add images, or a test/ folder of class folders."
        )
    if not request.need_train:
        train_names, train_labels = train_names[:0], train_labels[:0]
    elif not len(train_names):
        raise InputError(
            f"{request.source} has test images only. Add a train/ folder of class folders."
        )

    image_shape = survey(request, tree, [test_names.tolist(), train_names.tolist()])
    return Data(
        train=_split(tree, train_names, train_labels, image_shape, request.resize),
        test=_split(tree, test_names, test_labels, image_shape, request.resize),
        class_names=class_names,
        image_shape=image_shape,
        resize_rule=request.resize,
        layout=layout,
        left_out=dict(left_out or {}),
        resized="Image files",
    )


def _in_hash_order(
    listing: Listing, label_by_folder: dict[str, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns names, labels and hashes."""
    names = np.array(list(listing.classes), dtype=object)
    labels = np.array([label_by_folder[folder] for folder in listing.classes.values()], np.int32)
    hashes = name_hashes(name.removeprefix(listing.folder) for name in names)
    order = np.argsort(hashes)
    return names[order], labels[order], hashes[order]


def _split(
    tree: FileTree, names: np.ndarray, labels: np.ndarray, shape: ImageShape, rule: str
) -> Split:
    cache = PixelCache(len(names), shape)

    def pixels(position: int) -> np.ndarray:
        if (found := cache.get(position)) is None:
            found = decode(tree.file(names[position]), tree.describe(names[position]), shape, rule)
            cache.put(position, found)
        return found

    def read(positions: np.ndarray) -> np.ndarray:
        return np.stack([pixels(position) for position in positions])

    return Split(read, np.arange(len(names)), labels, shape, names)
