"""A data set from image files, all of which are checked before any is used."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gbn_core.errors import InputError
from gbn_core.migrations import DataRules
from gbn_core.pixels import FULL_DECODE_CROP
from training.data.bit_depths import DEPTHS, common_depth
from training.data.classes import sorted_names
from training.data.copies import number_images, with_honest_test
from training.data.decoding import IMAGE_SUFFIXES, Rendering
from training.data.file_trees import FileTree
from training.data.first_release.survey import first_survey
from training.data.labelling import number_classes
from training.data.limits import check_memory
from training.data.ordering import choose_test, composed, name_hashes
from training.data.request import Request
from training.data.scan import Scan
from training.data.split import Data, Reader, Split
from training.data.survey import survey

_MOST_SKIPPED_PERCENT = 1


@dataclass
class Listing:
    """The files of one split, all under `folder`, and each one's class."""

    folder: str
    classes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Files:
    """The training files and then the test files, each in the order of their names' hashes."""

    names: np.ndarray
    labels: np.ndarray
    hashes: np.ndarray
    is_listed_test: np.ndarray

    @property
    def has_own_test(self) -> bool:
        return bool(self.is_listed_test.any())

    def is_test_by_name(self) -> np.ndarray:
        return self.is_listed_test if self.has_own_test else choose_test(self.hashes, self.labels)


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
    labelling = number_classes(request, found)
    files = _in_order(train, test, {name: labelling.labels[composed(name)] for name in folders})

    is_test = files.is_test_by_name()
    if not is_test.any():
        raise InputError(
            f"{request.source} has too few images to set any aside for testing. "
            "Add images, or a test/ folder of class folders."
        )
    if request.need_train and is_test.all():
        raise InputError(
            f"{request.source} has test images only. Add a train/ folder of class folders."
        )

    if request.rules == DataRules.FIRST_RELEASE:
        used = [files.names[is_test].tolist(), files.names[~is_test & request.need_train].tolist()]
        shape = first_survey(request, tree, used)
        scan = Scan(tree, files.names, Rendering(shape, FULL_DECODE_CROP))
        identities = None
        sides = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    else:
        scan = _scanned(request, tree, files)
        fingerprints = scan.fingerprints()
        identities = number_images(fingerprints.get(at, at) for at in range(len(files.names)))
        sides = _sides(request, files, np.array(sorted(scan.seen)), identities)

    def reader_for(rule: str) -> Reader:
        return Scan(tree, files.names, scan.rendering._replace(rule=rule)).read

    shape = scan.rendering.shape
    training, testing = (
        Split(scan.read, side, files.labels[side], shape, files.names, identities, reader_for)
        for side in sides
    )
    damaged = {files.names[position]: "damaged or unreadable" for position in scan.faults}
    data = Data(
        train=training,
        test=testing,
        class_names=labelling.names,
        labelling=labelling,
        image_shape=shape,
        resize_rule=request.resize,
        resized="Image files",
        layout=layout,
        left_out={**(left_out or {}), **damaged},
        notes=_describe_depth(scan),
        bit_depth=scan.rendering.bit_depth,
        is_our_split=not files.has_own_test,
    )
    if identities is not None:
        name = files.names.item
        data = with_honest_test(data, request.source, name, name)
    return data if request.need_train else replace(data, train=training.take([]))


def _in_order(train: Listing, test: Listing, label_by_folder: dict[str, int]) -> _Files:
    names = np.array([*train.classes, *test.classes], dtype=object)
    folders = [*train.classes.values(), *test.classes.values()]
    labels = np.array([label_by_folder[folder] for folder in folders], np.int32)
    hashes = name_hashes(
        name.removeprefix(listing.folder) for listing in (train, test) for name in listing.classes
    )
    is_test = np.arange(len(names)) >= len(train.classes)
    order = np.lexsort((hashes, is_test))
    return _Files(names[order], labels[order], hashes[order], is_test)


def _scanned(request: Request, tree: FileTree, files: _Files) -> Scan:
    """Decodes each file once, unless the survey's sample missed some colour or some bits."""
    is_read = files.is_listed_test | (request.need_train or not files.has_own_test)
    read = np.flatnonzero(is_read)
    rendering = survey(request, tree, files.names[read[np.argsort(files.hashes[read])]].tolist())
    while True:
        check_memory(rendering.shape, len(read))
        scan = Scan(tree, files.names, rendering)
        scan.look_at(read.tolist())
        _check_damage(request, scan)
        height, width, channels = rendering.shape
        if not request.channels and any(seen.has_colour for seen in scan.seen.values()):
            channels = 3
        # A depth is never stored under the first release's rule, which has only one.
        depth = request.bit_depth or common_depth(_needed_depths(scan))
        if request.resize == FULL_DECODE_CROP:
            depth = None
        rendering = Rendering((height, width, channels), request.resize, depth)
        if rendering == scan.rendering:
            scan.look_for_copies_among(np.flatnonzero(~is_read).tolist())
            return scan


def _check_damage(request: Request, scan: Scan) -> None:
    count, total = len(scan.faults), len(scan.names)
    if 100 * count > _MOST_SKIPPED_PERCENT * total or not scan.seen:
        raise InputError(
            f"{count:,} of the {total:,} image files of {request.source} cannot be read, and at "
            f"most {_MOST_SKIPPED_PERCENT}% are skipped. Replace or remove these:\n  "
            + "\n  ".join(sorted(scan.faults.values()))
        )


def _sides(
    request: Request, files: _Files, sound: np.ndarray, identities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions for training and for testing. Of copies, the original comes first."""
    if files.has_own_test or request.rules == DataRules.FIRST_SPLIT:
        is_test = files.is_test_by_name()[sound]
        return sound[~is_test], sound[is_test]
    originals = _originals(files, sound, identities)
    tested = originals[choose_test(files.hashes[originals], files.labels[originals])]
    is_test = np.isin(identities[sound], identities[tested])
    return sound[~is_test], np.concatenate([tested, np.setdiff1d(sound[is_test], tested)])


def _originals(files: _Files, sound: np.ndarray, identities: np.ndarray) -> np.ndarray:
    """One file of each picture, whose name decides the side for all its copies.

    It has the shortest name, so that adding `a (1).png` does not move `a.png`. Ties go by a hash
    other than the split's, which would put a picture in the test the more often it is stored.
    """
    names = files.names[sound]
    lengths = np.array([len(composed(posixpath.basename(name))) for name in names])
    ties = name_hashes(map(float.hex, files.hashes[sound]))
    preferred = sound[np.lexsort((ties, lengths))]
    return np.sort(preferred[np.unique(identities[preferred], return_index=True)[1]])


def _needed_depths(scan: Scan) -> list[int]:
    return [seen.needed_depth for seen in scan.seen.values() if seen.needed_depth]


def _describe_depth(scan: Scan) -> tuple[str, ...]:
    depth, needed = scan.rendering.bit_depth, _needed_depths(scan)
    fitting = common_depth(needed)
    if fitting is None or fitting == (depth or DEPTHS[-1]) == DEPTHS[-1]:
        return ()
    if depth is None:
        return (
            f"16-bit files hold {fitting}-bit values, and look dark under the model's resize rule. "
            "Unless it was trained on them so, pass --resize crop.",
        )
    notes = [f"16-bit files are read as {depth}-bit values: {2**depth - 1:,} is white."]
    if max(needed) < depth:
        notes.append(f"That is the model's depth. These files' values fit in {max(needed)} bits.")
    if brighter := sum(each > depth for each in needed):
        notes.append(f"Files with larger values, each read at its own depth: {brighter:,}.")
    return (" ".join(notes),)
