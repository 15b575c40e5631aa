"""The image shape under the first release's rules, which the runs that it began must keep."""

from collections import Counter
from collections.abc import Sequence

from tqdm import tqdm

from gbn_core.pixels import FULL_DECODE_CROP
from training.data.decoding import (
    as_displayed,
    in_fewest_channels,
    is_stored_grey,
    mode_for,
    open_image,
)
from training.data.file_trees import FileTree
from training.data.request import Request
from training.data.resizing import shape_for
from training.data.split import ImageShape

# Only the sizes of the files within this budget are counted.
DECODED_PIXELS_PER_SPLIT = 500_000_000


def first_survey(request: Request, tree: FileTree, splits: Sequence[Sequence[str]]) -> ImageShape:
    """Checks every file's header and the first files' pixels. Returns the image shape to use."""
    if request.channels:
        mode_for(request.channels)
    sizes: Counter[tuple[int, int]] = Counter()
    maybe_colour = []
    for names in splits:
        budget = DECODED_PIXELS_PER_SPLIT
        for name in tqdm(names, "Checking images", delay=2, leave=False, disable=None):
            with open_image(tree.file(name), tree.describe(name), FULL_DECODE_CROP) as image:
                is_grey = is_stored_grey(image)
                if not is_grey:
                    maybe_colour.append(name)
                if budget > 0:
                    budget -= image.width * image.height
                    width, height = as_displayed(image, "L" if is_grey else "RGB").size
                    sizes[height, width] += 1
    channels = request.channels or _channels(tree, maybe_colour, sum(map(len, splits)))
    return shape_for(request, sizes, channels)


def _channels(tree: FileTree, maybe_colour: list[str], total: int) -> int:
    """A greyscale set stays so when a few of its files were saved in a colour mode."""
    if 2 * len(maybe_colour) > total or any(_has_colour(tree, name) for name in maybe_colour):
        return 3
    return 1


def _has_colour(tree: FileTree, name: str) -> bool:
    with open_image(tree.file(name), tree.describe(name), FULL_DECODE_CROP) as image:
        return in_fewest_channels(as_displayed(image, "RGB")).mode == "RGB"
