"""What a layout says of its files, and the training and test images that follow from that."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gbn_core.errors import InputError
from training.data.classes import folded, listed, spellings
from training.data.file_trees import FileTree
from training.data.files import Listing, data_from_files, image_names
from training.data.layouts.names import Role, means_no_class, means_unlabelled
from training.data.ordering import composed
from training.data.request import Request
from training.data.split import Data

NO_LABEL = "unlabelled"


class AmbiguousLayoutError(InputError):
    def __init__(self, source: str, first: str, second: str, remedy: str) -> None:
        super().__init__(f"{source} can be read in two ways: {first}; or {second}. {remedy}")


@dataclass
class Part:
    """Labelled images with one role. `where` names them in messages."""

    role: Role
    where: str
    listing: Listing


@dataclass
class Reading:
    """`parts` are in order of preference. `otherwise` is the reason for images not in `reasons`."""

    kind: str
    parts: list[Part]
    reasons: dict[str, str] = field(default_factory=dict)
    otherwise: str = "outside the class folders"
    label_files: list[str] = field(default_factory=list)

    def classes(self) -> dict[str, str]:
        return {name: label for part in self.parts for name, label in part.listing.classes.items()}

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        self.reasons.update(dict.fromkeys(names, reason))


def data_from_reading(request: Request, tree: FileTree, reading: Reading) -> Data:
    for part in reading.parts:
        classes = part.listing.classes
        for name in [name for name, label in classes.items() if means_unlabelled(label)]:
            del classes[name]
            reading.reasons[name] = NO_LABEL
    train = next((part for part in reading.parts if part.role == "train"), None)
    test = _test_part(request, reading, train)
    if test is None and not request.split:
        train, test = None, train
    listings = [part.listing if part else Listing("") for part in (train, test)]
    if not any(listing.classes for listing in listings):
        raise InputError(
            f"{request.source} has no labelled images for training or testing. Put them in class "
            "folders under train/ or test/, or list them in a CSV with their labels."
        )
    spelling = spellings(*(listing.classes.values() for listing in listings))
    for listing in listings:
        listing.classes = {name: spelling[label] for name, label in listing.classes.items()}
    if train and test and request.need_train:
        _check_trained(request.source, train, test)

    used = {*listings[0].classes, *listings[1].classes, *reading.label_files}
    images = set(image_names(tree))
    left_out = {
        name: reading.otherwise if name in images else "not an image in a known format"
        for name in tree.names
    } | reading.reasons
    return data_from_files(
        request,
        tree,
        *listings,
        layout=_sentence(reading.kind, train, test, spelling),
        left_out={name: reason for name, reason in left_out.items() if name not in used},
    )


def _test_part(request: Request, reading: Reading, train: Part | None) -> Part | None:
    """Chooses it, and gives the reason for each image of the other parts."""
    known = {*(train.listing.classes.values() if train else ()), *(request.class_names or ())}
    known = set(map(folded, known))
    test = None
    others = [part for part in reading.parts if part is not train]
    for part in sorted(others, key=lambda part: part.role != "test"):
        classes = part.listing.classes
        if train and part.role != "train":
            labels = set(classes.values())
            # Loaders that insist on class folders make people put unlabelled images in one.
            fake = {
                label
                for label in labels
                if folded(label) not in known and (len(labels) == 1 or means_no_class(label))
            }
            for name in [name for name, label in classes.items() if label in fake]:
                reading.reasons[name] = f"{NO_LABEL}: {classes.pop(name)!r} is no training class"
        if classes and test is None and part.role in ("test", "validation"):
            test = part
        else:
            reading.leave_out(classes, _why_unused(part, train, test))
    return test


def _why_unused(part: Part, train: Part | None, test: Part | None) -> str:
    if part.role == "train" and train:
        return f"the training images are those of {train.where}"
    if part.role == "unlabelled" or test is None:
        return "set aside for prediction"
    return f"the test images are those of {test.where}, and validation draws on the training images"


def _check_trained(source: str, train: Part, test: Part) -> None:
    trained = set(train.listing.classes.values())
    if untrained := sorted(set(test.listing.classes.values()) - trained):
        raise InputError(
            f"In {source}, {test.where} has classes with no training image: {listed(untrained)}. "
            f"The classes of {train.where} are {listed(sorted(trained))}. Rename them to match, "
            "add training images, or remove them."
        )


def _sentence(kind: str, train: Part | None, test: Part | None, spelling: dict[str, str]) -> str:
    if train and test:
        sides = f"training images from {train.where} and test images from {test.where}"
    elif train:
        sides = f"the images of {train.where}, with about a fifth set aside for testing"
    else:
        sides = f"test images from {test.where}" if test else "no images"
    respelled = sorted(name for name, used in spelling.items() if composed(name) != used)
    merged = f"; case is ignored in {listed(respelled)}" if respelled else ""
    return f"{kind}: {sides}{merged}."
