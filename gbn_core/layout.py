"""From channels-last images to the axes that a model takes."""

import math
from typing import Any, NamedTuple

from gbn_core.errors import InputError
from gbn_core.source import Shape, Source

MOST_COLOUR_CHANNELS = 4


class Layout(NamedTuple):
    is_channels_first: bool
    rank: int  # of one input: 3, or 2 without a channel axis, or 1 for a flat one

    def shape_for(self, image: tuple[int, ...]) -> tuple[int, ...]:
        if self.rank == 1:
            return (math.prod(image),)
        if len(image) == 2 and self.rank == 3:
            image = (*image, 1)
        if len(image) == 3 and self.rank == 2 and image[2] == 1:
            return image[:2]
        return (image[2], *image[:2]) if self.is_channels_first and len(image) == 3 else image

    def arranged(self, images: Any, ops: Any) -> Any:
        """`ops` is NumPy or `keras.ops`."""
        image = tuple(images.shape[1:])
        if self.is_channels_first and len(image) == 3:
            images = ops.transpose(images, (0, 3, 1, 2))
        is_done = len(image) == self.rank
        return images if is_done else ops.reshape(images, (-1, *self.shape_for(image)))


def fits(actual: Shape, shape: Shape) -> bool:
    return len(actual) == len(shape) and all(
        wanted in (None, size) for size, wanted in zip(actual, shape, strict=True)
    )


def declared_image_shape(source: Source, channels_first: bool | None) -> Shape | None:
    """`(height, width, channels)`, with None for any size; None if the input does not tell."""
    shape = source.input_shape
    if shape is None or len(shape) not in (2, 3):
        return None
    if len(shape) == 2:
        return (*shape, 1)
    if channels_first is None:
        first, last = (0 < (size or 0) <= MOST_COLOUR_CHANNELS for size in (shape[0], shape[2]))
        channels_first = first if first != last else source.usually_channels_first
    return (*shape[1:], shape[0]) if channels_first else shape


def square_image(source: Source) -> tuple[int, int, int] | None:
    """The square grey or colour image that fills a flat input."""
    if source.input_shape is None or len(source.input_shape) != 1:
        return None
    values = source.input_shape[0] or 0
    shapes = [(side := math.isqrt(values // channels), side, channels) for channels in (1, 3)]
    return next((shape for shape in shapes if math.prod(shape) == values > 0), None)


def possible_layouts(
    source: Source, channels_first: bool | None, image: tuple[int, ...]
) -> list[Layout]:
    """The likeliest first."""
    declared, habit = source.input_shape, source.usually_channels_first
    if declared is None:
        is_first = bool(habit if channels_first is None else channels_first)
        # A PyTorch module does not say whether it flattens its input itself.
        ranks = (3, 1, 2) if habit else (3,) if is_first else (len(image),)
        return [Layout(is_first, rank) for rank in ranks]
    has_order = len(declared) == 3 or (len(image) == 3 and image[2] > 1)
    orders = [bool(habit), not habit] if channels_first is None else [channels_first]
    layouts = [Layout(first, len(declared)) for first in (orders if has_order else [False])]
    if fitting := [layout for layout in layouts if fits(layout.shape_for(image), declared)]:
        return fitting
    raise InputError(
        f"{source.name} takes inputs of shape {declared}, which images of shape {image} do not "
        "fill. Use images of its size and channels (--image-size in a command)."
    )
