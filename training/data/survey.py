"""A look at a sample of image files: what shape and bit depth suit them?"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from gbn_core.errors import InputError
from gbn_core.pixels import FULL_DECODE_CROP
from training.data.bit_depths import common_depth, is_deep, to_eight_bits
from training.data.decoding import (
    ImageFile,
    Rendering,
    as_displayed,
    displayed_size,
    in_fewest_channels,
    is_stored_grey,
    mode_for,
    open_image,
)
from training.data.file_trees import FileTree
from training.data.request import Request
from training.data.resizing import shape_for

_MOST_FILES = 2000
# A zip gives no header without unpacking its file.
_MOST_PIXELS = 500_000_000
_MOST_DECODED = 16


def survey(request: Request, tree: FileTree, names: Sequence[str]) -> Rendering:
    """`names` are in a random order. The scan of all files may yet find colour, or more bits."""
    sizes: Counter[tuple[int, int]] = Counter()
    maybe_colour, deep, pixels = [], [], 0
    for name in names[:_MOST_FILES]:
        # The scan reports every damaged file.
        with suppress(InputError), open_image(tree.file(name), name) as image:
            width, height = displayed_size(image)
            sizes[height, width] += 1
            pixels += width * height
            if not is_stored_grey(image):
                maybe_colour.append(name)
            if is_deep(image):
                deep.append(name)
        if pixels > _MOST_PIXELS:
            break
    channels = request.channels or _channels(tree, maybe_colour, sizes.total())
    mode_for(channels)
    shape = shape_for(request, sizes or Counter([(1, 1)]), channels)
    if request.resize == FULL_DECODE_CROP:
        return Rendering(shape, request.resize)
    depth = request.bit_depth or depth_of(deep[:_MOST_DECODED], tree.file)
    return Rendering(shape, request.resize, depth)


def depth_of(names: Iterable[str], find: Callable[[str], ImageFile] = Path) -> int | None:
    """The bit depth that these files would have as a data set."""
    depths = []
    for name in names:
        with suppress(InputError), open_image(find(name), name) as image:
            if is_deep(image):
                depths.append(to_eight_bits(image, 0)[1])
    return common_depth([depth for depth in depths if depth])


def _channels(tree: FileTree, maybe_colour: list[str], total: int) -> int:
    """A greyscale set stays so when a few of its files were saved in a colour mode."""
    if 2 * len(maybe_colour) > total:
        return 3
    for name in maybe_colour[:_MOST_DECODED]:
        with suppress(InputError), open_image(tree.file(name), name) as image:
            if in_fewest_channels(as_displayed(image, "RGB")).mode == "RGB":
                return 3
    return 1
