"""The folders that hold images, seen through the wrappers and copies that archives add."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from training.data.classes import folded
from training.data.file_trees import FileTree
from training.data.layouts.names import is_plain_split

_FILES_COMPARED = 8


@dataclass(eq=False)
class Folder:
    """`path` is empty or ends in `/`. `own_images` are those that lie in no subfolder."""

    name: str
    path: str
    own_images: list[str] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)

    def walk(self) -> Iterator["Folder"]:
        yield self
        for subfolder in self.subfolders:
            yield from subfolder.walk()

    def images(self) -> list[str]:
        return [name for folder in self.walk() for name in folder.own_images]

    def subfolder_names(self) -> set[str]:
        return {folded(subfolder.name) for subfolder in self.subfolders}


def folder_tree(images: Iterable[str]) -> Folder:
    folders = {"": Folder("", "")}

    def folder_at(path: str) -> Folder:
        if path not in folders:
            above, slash, name = path[:-1].rpartition("/")
            folders[path] = Folder(name, path)
            folder_at(above + slash).subfolders.append(folders[path])
        return folders[path]

    for name in sorted(images):
        folder_at(name[: name.rfind("/") + 1]).own_images.append(name)
    return folders[""]


def unwrapped(folder: Folder, classes: Collection[str] = (), *, to_split: bool = False) -> Folder:
    """Skips folders that only hold the next one. It stops above one of the folded `classes`."""
    while len(folder.subfolders) == 1 and (inner := folder.subfolders[0]).subfolders:
        below = unwrapped(inner).subfolder_names() | inner.subfolder_names()
        if folded(inner.name) in classes and below.isdisjoint(classes):
            break
        if to_split and is_plain_split(inner.name) and not holds_only_splits(unwrapped(inner)):
            break
        folder = inner
    return folder


def holds_only_splits(folder: Folder) -> bool:
    return bool(folder.subfolders) and all(is_plain_split(sub.name) for sub in folder.subfolders)


def remove_copies(tree: FileTree, root: Folder) -> dict[str, str]:
    """Removes each folder that repeats the tree around or beside it. Returns why, by image."""
    reasons: dict[str, str] = {}
    for folder in root.walk():
        for suspect, original in list(_suspects(folder)):
            if suspect in folder.subfolders and _repeats(tree, unwrapped(suspect), original):
                folder.subfolders.remove(suspect)
                reason = f"in a second copy of {original.path or 'the data set'}"
                reasons |= dict.fromkeys(suspect.images(), reason)
    return reasons


def _suspects(parent: Folder) -> Iterator[tuple[Folder, Folder]]:
    """Yields subfolders, each with a folder that it may be a copy of."""
    around = parent.subfolder_names()
    namesakes: dict[str, Folder] = {}
    for suspect in sorted(parent.subfolders, key=lambda folder: len(unwrapped(folder).path)):
        inner = unwrapped(suspect)
        if len(inner.subfolders) < 2:
            continue
        if inner.subfolder_names() <= around:
            siblings = [folder for folder in parent.subfolders if folder is not suspect]
            yield suspect, Folder(parent.name, parent.path, parent.own_images, siblings)
        # Siblings of other names may be classes or splits, whatever they hold.
        if (first := namesakes.setdefault(folded(inner.name), inner)) is not inner:
            yield suspect, first


def _repeats(tree: FileTree, copy: Folder, original: Folder) -> bool:
    if not copy.subfolder_names() <= original.subfolder_names():
        return False
    copied, stored = (
        {folded(name.removeprefix(folder.path)): name for name in folder.images()}
        for folder in (copy, original)
    )
    sample = list(copied)[:: max(1, len(copied) // _FILES_COMPARED)]
    return copied.keys() <= stored.keys() and all(
        tree.read(copied[name]) == tree.read(stored[name]) for name in sample
    )
