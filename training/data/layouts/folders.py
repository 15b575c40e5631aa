"""Classes and splits from the names and nesting of folders."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gbn_core.errors import InputError
from training.data.classes import folded, listed
from training.data.file_trees import FileTree
from training.data.files import Listing, image_names
from training.data.layouts.folder_tree import (
    Folder,
    folder_tree,
    holds_only_splits,
    remove_copies,
    unwrapped,
)
from training.data.layouts.names import (
    Role,
    SplitName,
    is_batch,
    is_container,
    is_plain_split,
    means_masks,
    means_no_class,
    means_unlabelled,
    role_of,
    split_name,
)
from training.data.layouts.reading import NO_LABEL, AmbiguousLayoutError, Part, Reading
from training.data.request import Request

_KIND = "Class folders"
_USUAL_LAYOUT = (
    "Lay it out as CLASS/image.png, or as train/CLASS/image.png and test/CLASS/image.png, or add "
    "a CSV of file names and labels."
)
_IF_CLASSES = "If they are classes, move them all into a new folder named train."
# As often classes as splits, unless they hold class folders.
_EVERYDAY_WORDS = ("train", "training", "valid", "dev", "development")
_NEARLY_ALL = 0.9


class _Split(NamedTuple):
    """`inside` is where its class folders lie, if it has any."""

    folder: Folder
    name: SplitName
    inside: Folder

    @property
    def is_labelled(self) -> bool:
        below = self.inside.subfolders
        return len(below) > 1 or any(not means_no_class(folder.name) for folder in below)


def read_folders(request: Request, tree: FileTree) -> Reading:
    images = image_names(tree)
    if not images:
        raise InputError(f"{request.source} has no images. {_USUAL_LAYOUT}")
    root = folder_tree(images)
    _refuse_masks(request.source, root)
    copies = remove_copies(tree, root)
    reader = _Reader(request.source, set(map(folded, request.class_names or ())))
    reading = reader.read(root)
    reading.reasons |= copies
    return reading


def _refuse_masks(source: str, root: Folder) -> None:
    """Beside a folder that is only called images, masks would make an easy second class."""
    for folder in root.walk():
        masks = [each for each in folder.subfolders if means_masks(each.name)]
        if masks and any(is_container(each.name) for each in folder.subfolders):
            raise InputError(
                f"In {source}, {masks[0].path} seems to hold segmentation masks, which are no "
                "class. Move such folders away, and give each class a folder of its own."
            )


class _Reader:
    """The model's classes settle only what would be refused, so evaluation splits as training."""

    def __init__(self, source: str, model_classes: set[str]) -> None:
        self._source, self._model_classes = source, model_classes

    def read(self, folder: Folder) -> Reading:
        root = unwrapped(folder, self._model_classes, to_split=True)
        if not root.subfolders:
            raise InputError(
                f"{self._source} has images, but none in a class folder. {_USUAL_LAYOUT}"
            )
        splits = self._splits(root)
        if _apart_from(root, splits) and (reading := self._splits_below_classes(root)):
            return reading
        if any(split.is_labelled for split in splits):
            return self._splits_above_classes(root, splits)
        return (
            self._splits_in_class_names(root, splits)
            or self._data_set_further_down(root)
            or self._classes_alone(root, splits)
        )

    def _splits(self, root: Folder) -> list[_Split]:
        """The subfolders that are splits by name. `seg_train` needs a partner to be one."""
        named = [
            _Split(folder, name, unwrapped(folder, self._model_classes))
            for folder in root.subfolders
            if (name := split_name(folder.name))
        ]
        splits = []
        for split in named:
            if split.name.rest and not any(_are_partners(split, other) for other in named):
                continue
            # As in train/{train,val}/CLASS beside test/CLASS.
            nested = self._splits(split.inside) if holds_only_splits(split.inside) else []
            splits += nested if any(inner.is_labelled for inner in nested) else [split]
        return sorted(splits, key=lambda split: (split.name.preference, len(split.folder.path)))

    def _splits_above_classes(self, root: Folder, splits: list[_Split]) -> Reading:
        labelled = [split for split in splits if split.is_labelled]
        trains = [split for split in labelled if split.name.role == "train"]
        others = _apart_from(root, splits)
        parts = [_part(split.name.role, split.inside) for split in labelled]
        if not trains:
            others = _apart_from(root, [s for s in splits if s in labelled or _is_no_class(s)])
            if others and (train := _training_beside(root, others, labelled[0].inside)):
                parts.append(train)
            elif others:
                return self._classes_or_refusal(root, labelled[0], others)
        elif len(splits) == 1 and others:
            if _is_one_class_of_many(trains[0], others):
                return _classes(root)
            if trains[0].folder.name.lower() in _EVERYDAY_WORDS or len(others) > 1:
                return self._classes_or_refusal(root, trains[0], others)
        elif len(trains) > 1 and trains[0].name.preference == trains[1].name.preference:
            raise AmbiguousLayoutError(
                self._source,
                f"the training images are in {trains[0].folder.path}",
                f"they are in {trains[1].folder.path}",
                "Merge the two, or name the one to use train.",
            )
        reading = Reading(_KIND, parts)
        for split in splits:
            if not split.is_labelled:
                reading.leave_out(split.folder.images(), f"{NO_LABEL}: in no class folder")
        return reading

    def _classes_or_refusal(self, root: Folder, split: _Split, others: list[Folder]) -> Reading:
        if root.subfolder_names() <= self._model_classes:
            return _classes(root)
        raise AmbiguousLayoutError(
            self._source,
            f"the classes are {_names(root.subfolders)}",
            f"{split.folder.path} is a split with the classes {_names(split.inside.subfolders)}",
            f"{_IF_CLASSES} If it is a split, move {_names(others)} away.",
        )

    def _splits_in_class_names(self, root: Folder, splits: list[_Split]) -> Reading | None:
        """Reads train_cats/, test_cats/, train_dogs/ and test_dogs/."""
        rests = {split.name.rest for split in splits}
        if len(rests) < 2 or "" in rests or _apart_from(root, splits):
            return None
        return _gathered(root, [(split.name.rest, split) for split in splits])

    def _splits_below_classes(self, root: Folder) -> Reading | None:
        """Reads CLASS/train/ and CLASS/test/."""
        below = {
            folder: splits
            for folder in root.subfolders
            if (splits := self._splits(inside := unwrapped(folder)))
            and not _apart_from(inside, splits)
        }
        pairs = [(folder.name, split) for folder, splits in below.items() for split in splits]
        if len({split.name.role for _, split in pairs}) < 2:
            return None
        if any(_has_own_classes(split.inside) for _, split in pairs):
            return None
        if whole := [folder for folder in root.subfolders if folder not in below]:
            if all(is_plain_split(folder.name) for folder in below):
                return None
            raise AmbiguousLayoutError(
                self._source,
                f"the classes are {_names(below)}, each with its own splits",
                f"they include {_names(whole)}, with no splits",
                "Give every class the same split folders, and move other folders away.",
            )
        return _gathered(root, pairs)

    def _data_set_further_down(self, root: Folder) -> Reading | None:
        """Finds data/train/ and data/test/ beside a project's other folders."""
        found: list[Folder] = []
        for folder in list(root.walk())[1:]:
            splits = self._splits(folder)
            is_inside = any(folder.path.startswith(outer.path) for outer in found)
            if len(splits) > 1 and not is_inside and any(split.is_labelled for split in splits):
                found.append(folder)
        if len(found) > 1:
            raise AmbiguousLayoutError(
                self._source,
                f"the data set is {found[0].path}",
                f"it is {' or '.join(folder.path for folder in found[1:4])}",
                "Pass the one to use, unpacked if it is in a zip.",
            )
        return self.read(found[0]) if found else None

    def _classes_alone(self, root: Folder, splits: list[_Split]) -> Reading:
        others = _apart_from(root, splits)
        if not others and (len(splits) > 1 or not root.subfolder_names() <= self._model_classes):
            raise InputError(
                f"In {self._source}, the images of {_names(root.subfolders)} have no class "
                f"folders. {_USUAL_LAYOUT}"
            )
        if len(others) == 1 and splits and all(map(_is_no_class, splits)):
            inside = unwrapped(others[0])
            if _has_own_classes(inside):
                return _classes(inside)
        if root.subfolder_names() <= self._model_classes:
            return _classes(root)
        classes = f"the classes are {_names(root.subfolders)}"
        doubtful = [split.folder for split in splits if _is_no_class(split)]
        doubtful += [f for f in others if role_of(f.name) == "unlabelled"]
        doubtful = [folder for folder in doubtful if not means_unlabelled(folder.name)]
        if doubtful and len(root.subfolders) > 2:
            raise AmbiguousLayoutError(
                self._source,
                classes,
                f"the images of {_names(doubtful)} are an unlabelled split",
                f"{_IF_CLASSES} Otherwise move {_names(doubtful)} away.",
            )
        if inner := _classes_one_level_down(root):
            raise AmbiguousLayoutError(
                self._source,
                classes,
                f"they are {_names(inner.subfolders)}, as in {inner.path}",
                "For the first, move those folders into a new one named train. For the second, "
                f"pass {inner.path} alone, or name the outer folders train and test.",
            )
        return _classes(root)


def _are_partners(split: _Split, other: _Split) -> bool:
    if split.name.role == other.name.role:
        return False
    shared = split.inside.subfolder_names() & other.inside.subfolder_names()
    return split.name.rest == other.name.rest or sum(not is_batch(name) for name in shared) > 1


def _is_no_class(split: _Split) -> bool:
    return split.folder.name.lower() not in _EVERYDAY_WORDS


def _has_own_classes(folder: Folder) -> bool:
    return sum(not is_batch(name) for name in folder.subfolder_names()) > 1


def _is_one_class_of_many(train: _Split, others: list[Folder]) -> bool:
    """Whether train/, for all its subfolders, holds trains, as bus/ beside it holds buses."""
    if not _has_own_classes(train.inside):
        return True
    if 2 * len(train.folder.own_images) > len(train.folder.images()):
        return True
    return len(others) > 1 and all(
        other.subfolders and other.subfolder_names().isdisjoint(train.inside.subfolder_names())
        for other in others
    )


def _training_beside(root: Folder, others: list[Folder], test: Folder) -> Part | None:
    """The test's classes outside any split: in `root` itself, or in one folder of any name."""
    places = [Folder(root.name, root.path, subfolders=others), *map(unwrapped, others)]
    matching = [place for place in places if place.subfolder_names() & test.subfolder_names()]
    return _part("train", matching[0]) if len(matching) == 1 else None


def _classes_one_level_down(root: Folder) -> Folder | None:
    """A subfolder whose own subfolders are as likely to be the classes as those of `root`."""
    nested = {
        folder: inner for folder in root.subfolders if _has_own_classes(inner := unwrapped(folder))
    }
    uses = Counter(name for inner in nested.values() for name in inner.subfolder_names())
    total = len(root.images())
    for folder, inner in nested.items():
        names = inner.subfolder_names()
        is_repeated = 2 * sum(uses[name] > 1 for name in names) > len(names)
        is_all = len(root.subfolders) > 1 and len(folder.images()) > _NEARLY_ALL * total
        repeats_root = len(names & root.subfolder_names()) > 1
        if is_repeated or is_all or repeats_root or is_container(folder.name):
            return inner
    return None


def _apart_from(root: Folder, splits: Sequence[_Split]) -> list[Folder]:
    return [
        folder
        for folder in root.subfolders
        if not any(split.folder.path.startswith(folder.path) for split in splits)
    ]


def _classes(root: Folder) -> Reading:
    return Reading(_KIND, [_part("train", root)])


def _part(role: Role, folder: Folder) -> Part:
    classes = {name: sub.name for sub in folder.subfolders for name in sub.images()}
    return Part(role, folder.path or "the top folder", Listing(folder.path, classes))


def _gathered(root: Folder, splits_by_class: list[tuple[str, _Split]]) -> Reading:
    parts: dict[Role, Part] = {}
    for class_name, split in splits_by_class:
        role, where = split.name.role, f"{split.folder.path} and its like"
        part = parts.setdefault(role, Part(role, where, Listing(root.path)))
        part.listing.classes |= dict.fromkeys(split.folder.images(), class_name)
    return Reading("Split folders for each class", list(parts.values()))


def _names(folders: Iterable[Folder]) -> str:
    return listed([folder.name for folder in folders])
