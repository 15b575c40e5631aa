"""The range of an image's values, and the rules that bring it to a model's size."""

import re
from typing import TYPE_CHECKING, NamedTuple

from gbn_core.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

# Resizing and colour conversion leave values this far outside [0, 1]. They are clipped.
ROUNDING = 1e-4
MAX_PIXELS = 256_000_000

# Models store these names. Other pixels need another name.
RESIZE_RULES = ("crop", "stretch", "pad")
# What a new run takes: it cuts nothing off, wherever in a photo the subject is.
WHOLE_IMAGE = "stretch"
# The first release's crop, which decodes every file at its full size.
FULL_DECODE_CROP = "center-crop-bilinear"
STORED_RESIZE_RULES = (*RESIZE_RULES, FULL_DECODE_CROP)
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
_MOST_SCALED = 100  # times the pixels that are kept


class PublishedResize(NamedTuple):
    """The resizing of a hub model's own pipeline: it scales an image, and keeps the centre.

    Attributes:
        fit: `"crop"` keeps the aspect ratio, and `"stretch"` does not.
        kept: The share of the scaled image's shorter side that is kept.
        centring: How half of an odd margin becomes whole pixels: `"floor"` or `"round"`.
    """

    fit: str
    kept: float
    interpolation: str
    centring: str

    @property
    def rule(self) -> str:
        return f"{self.fit}:{self.kept:.5g}:{self.interpolation}:{self.centring}"

    @property
    def description(self) -> str:
        how = "keeping the aspect ratio" if self.fit == "crop" else "each side on its own"
        cut = f", then cut to the central {self.kept:.1%}" if self.kept < 1 else ""
        return f"scaled with {self.interpolation} interpolation, {how}{cut}"

    def apply(self, image: "Image", height: int, width: int) -> "Image":
        from PIL.Image import Resampling

        across, down = round(width / self.kept), round(height / self.kept)
        if self.fit == "crop":
            across, down = (
                max(across, down * image.width // image.height),
                max(down, across * image.height // image.width),
            )
        whole = round if self.centring == "round" else int
        left, top = whole((across - width) / 2), whole((down - height) / 2)
        resampling = Resampling[self.interpolation.upper()]
        if across * down <= _MOST_SCALED * width * height:
            scaled = image.resize((across, down), resampling)
            return scaled.crop((left, top, left + width, top + height))
        # All of a long strip could fill the memory. This differs only in rounding.
        box = (
            left * image.width / across,
            top * image.height / down,
            (left + width) * image.width / across,
            (top + height) * image.height / down,
        )
        return image.resize((width, height), resampling, box)


def published_resize(rule: str) -> PublishedResize | None:
    """The resizing whose `rule` this is; None for any other rule."""
    pattern = rf"(crop|stretch):(1|0\.[1-9]\d*):({'|'.join(INTERPOLATIONS)}):(floor|round)"
    found = re.fullmatch(pattern, rule)
    return PublishedResize(found[1], float(found[2]), found[3], found[4]) if found else None


def is_resize_rule(rule: str) -> bool:
    return rule in STORED_RESIZE_RULES or published_resize(rule) is not None


def check_pixels(name: str, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(
            f"{name} is {height}x{width}, past the limit of {MAX_PIXELS:,} pixels an image. "
            "Scale it down."
        )
