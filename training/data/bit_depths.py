"""Files of more than 8 bits a value: which value is white, and their 8-bit pixels.

Cameras write 10, 12 or 14 bits into 16-bit files and do not say so. Scaling each file by its own
brightest value would erase the differences between files, so a data set has one depth.
"""

from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin
from PIL.ImageFile import ImageFile

from gbn_core.pixels import ROUNDING

DEPTHS = (8, 10, 12, 14, 16)

# A stray file of full range should not turn all the others black.
_SHARE_THAT_FITS = 0.99
_WHITE_IS_ZERO = 0

# Pillow knows these greyscale TIFFs in one byte order or polarity only.
for _order, _sixteen in (TiffImagePlugin.II, "I;16"), (TiffImagePlugin.MM, "I;16B"):
    for _polarity in 0, 1:
        for _bits, _modes in (12, ("I;16", "I;12")), (16, (_sixteen, _sixteen)):
            TiffImagePlugin.OPEN_INFO.setdefault((_order, _polarity, (1,), 1, (_bits,), ()), _modes)


def common_depth(depths: Sequence[int]) -> int | None:
    """One depth for files whose values need these, or None if there are no such files."""
    return int(np.quantile(depths, _SHARE_THAT_FITS, method="higher")) if depths else None


def is_deep(image: ImageFile) -> bool:
    """Whether an image that is not yet loaded has more than 8 bits a value."""
    return is_deep_grey(image) or _colour_layout(image) is not None


def is_deep_grey(image: ImageFile) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def to_eight_bits(image: ImageFile, least_depth: int) -> tuple[Image.Image, int | None]:
    """Also returns the depth that the values need, unless the file itself says what is white."""
    tags = getattr(image, "tag_v2", {})
    white, needed = _declared_white(image), None
    values = np.asarray(image) if is_deep_grey(image) else _colour_values(image)
    colours = values if values.ndim == 2 else values[..., :3]
    if white is None:
        needed = _depth_needed(colours)
        white = 2 ** max(needed, least_depth) - 1
    pixels = _scaled(colours, white)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        pixels = 255 - pixels
    if image.mode == "RGBA":
        pixels = np.dstack([pixels, _scaled(values[..., 3], max(white, values[..., 3].max()))])
    return Image.fromarray(pixels), needed


def from_full_range(image: ImageFile) -> tuple[Image.Image, int | None]:
    """`to_eight_bits` for the models that were trained with 65,535 for white in every file."""
    values = np.asarray(image)
    if image.mode == "F":
        return Image.fromarray(_scaled(values, 1)), None
    return Image.fromarray(_scaled(values, 2**16 - 1)), _depth_needed(values)


def _depth_needed(values: np.ndarray) -> int:
    peak = values.max()
    return next((depth for depth in DEPTHS if peak < 2**depth), DEPTHS[-1])


def _scaled(values: np.ndarray, white: int) -> np.ndarray:
    # Pillow's `convert` clips at 255, which turns a 16-bit image white.
    values = values.astype(np.float32)
    low, high = values.min(), values.max()
    if not -ROUNDING <= low <= high <= white + ROUNDING:
        raise ValueError(f"its values run from {low:g} to {high:g}, outside [0, {white}]")
    return np.rint(values * (255 / int(white))).astype(np.uint8)


def _declared_white(image: ImageFile) -> int | None:
    if image.mode == "F":
        return 1
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,):
        return 2**12 - 1
    # Pillow has then stretched the values from the file's stated maximum to 16 bits.
    is_stretched = image.format == "PPM" and image.tile[0].codec_name != "raw"
    return 2**16 - 1 if is_stretched else None


def _colour_values(image: ImageFile) -> np.ndarray:
    """Pillow keeps each value's high byte. Told the other byte order, it keeps the low one."""
    layout = _colour_layout(image)
    assert layout is not None and image.fp is not None
    other = layout[:-1] + ("L" if layout.endswith("B") else "B")
    with Image.open(image.fp, formats=["PNG", "TIFF"]) as reopened:
        reopened.tile = [
            tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
            for tile in reopened.tile
        ]
        low = np.asarray(reopened)
    return np.asarray(image).astype(np.uint16) << 8 | low


def _colour_layout(image: ImageFile) -> str | None:
    """Pillow's name for the bytes of a 16-bit colour file."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    arguments = image.tile[0].args
    layout = str(arguments[0] if isinstance(arguments, tuple) else arguments)
    return layout if layout.startswith(("RGB;16", "RGBA;16")) else None
