"""Class folders as the first release read them, so that its runs keep their split."""

import posixpath
import sys
from dataclasses import replace

from gbn_core.errors import InputError
from gbn_core.migrations import DataRules
from training.data.file_trees import open_tree
from training.data.files import Listing, data_from_files, image_names
from training.data.request import Request
from training.data.sources import tiny_imagenet
from training.data.split import Data

_TRAIN_FOLDERS = ("train", "training")
_TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")


def accepts(request: Request) -> bool:
    return request.rules == DataRules.FIRST_RELEASE and request.tree is not None


def load(request: Request) -> Data:
    if tiny_imagenet.accepts(request):
        assert request.tree is not None
        in_colour = replace(request, channels=request.channels or 3)
        return data_from_files(in_colour, request.tree, *tiny_imagenet.listings(request.tree))
    tree = open_tree(request.path, raw_names=True)
    assert tree is not None
    names = image_names(tree)
    root = _root(names, request.class_names or ())
    everything = _listing(names, root)
    if not everything.classes:
        raise InputError(f"{request.source} no longer has class folders of images. Restore them.")
    folders = sorted(set(everything.classes.values()))
    train = _split_listing(names, root, folders, _TRAIN_FOLDERS)
    test = _split_listing(names, root, folders, _TEST_FOLDERS)
    if not train.classes and not test.classes:
        train = everything
    return data_from_files(request, tree, train, test, layout="Class folders, as the run began.")


def _root(names: list[str], class_names: tuple[str, ...]) -> str:
    """Skips folders that only wrap the data set, as archives tend to have."""
    folders = {posixpath.dirname(name) for name in names}
    root = ""
    while True:
        below = [folder.removeprefix(root) for folder in folders if folder.startswith(root)]
        tops = {folder.partition("/")[0] for folder in below if folder}
        if len(tops) != 1 or not any("/" in folder for folder in below):
            return root
        (top,) = tops
        if top in class_names or top.lower() in (*_TRAIN_FOLDERS, *_TEST_FOLDERS):
            return root
        root += f"{top}/"


def _split_listing(
    names: list[str], root: str, folders: list[str], candidates: tuple[str, ...]
) -> Listing:
    """Lists the first of the `candidates` that exists and holds class folders."""
    listings = (
        _listing(names, f"{root}{folder}/")
        for candidate in candidates
        for folder in folders
        if folder.lower() == candidate
    )
    return next((listing for listing in listings if listing.classes), Listing(root))


def _listing(names: list[str], folder: str) -> Listing:
    listing = Listing(folder)
    for name in names:
        class_name, in_class_folder, _ = name.removeprefix(folder).partition("/")
        if name.startswith(folder) and in_class_folder:
            listing.classes[name] = sys.intern(class_name)
    return listing
