"""From an image file to pixels, the same way for training, evaluation and prediction."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile as OpenImage

from gbn_core.errors import InputError
from gbn_core.pixels import FULL_DECODE_CROP, MAX_PIXELS, check_pixels, published_resize
from training.data import bit_depths, resizing
from training.data.pillow_settings import allowing_photos
from training.data.split import ImageShape, to_unit_range

ImageFile = Path | IO[bytes]

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".hif"),
)
# Pillow would otherwise go by content alone, and hand PostScript to an interpreter.
_FORMATS = sorted(
    {name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES}
)
_MODE_BY_CHANNELS = {1: "L", 3: "RGB"}
_TURN_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {_TURN_BY_ORIENTATION[orientation] for orientation in (5, 6, 7, 8)}

# A JPEG can be decoded at 1/2, 1/4 or 1/8 of its size. Models depend on when that is done.
LEAST_DRAFTED_PIXELS = 1_000_000
_DRAFT_MARGIN = 3


class Rendering(NamedTuple):
    """How files become pixels. `bit_depth` is that of the data set's 16-bit files, if known."""

    shape: ImageShape
    rule: str
    bit_depth: int | None = None


class Shown(NamedTuple):
    """What a viewer shows: upright, 8 bits a channel, transparent parts on white.

    `size` is the full (width, height), which a draft `image` is smaller than. `needed_depth` is
    for a 16-bit file: how many of the bits its values use.
    """

    image: Image.Image
    size: tuple[int, int]
    needed_depth: int | None

    def pixels(self, rendering: Rendering) -> np.ndarray:
        height, width, channels = rendering.shape
        image = in_mode(self.image, mode_for(channels))
        resized = resizing.resize(image, height, width, rendering.rule)
        return np.asarray(resized).reshape(rendering.shape)


def read_image(
    path: str | os.PathLike[str],
    image_shape: ImageShape,
    resize: str = "crop",
    bit_depth: int | None = None,
) -> np.ndarray:
    """Returns the file as float32 in [0, 1] of `image_shape`, just as a data source would.

    A 16-bit file is read at `bit_depth`, or at the depth that its values need if that is more.
    """
    resizing.check_rule(resize)
    return to_unit_range(decode(Path(path), str(path), image_shape, resize, bit_depth))


def decode(
    file: ImageFile, name: str, image_shape: ImageShape, rule: str, bit_depth: int | None = None
) -> np.ndarray:
    """Returns uint8 pixels of `image_shape`."""
    rendering = Rendering(image_shape, rule, bit_depth)
    with open_image(file, name, rule) as image:
        return show(image, rendering).pixels(rendering)


def mode_for(channels: int) -> str:
    if channels not in _MODE_BY_CHANNELS:
        raise InputError(
            f"The model takes {channels} channels, and image files give 1 or 3. "
            "Pass the images as arrays in an .npz file."
        )
    return _MODE_BY_CHANNELS[channels]


@contextmanager
def open_image(file: ImageFile, name: str, rule: str = "crop") -> Iterator[OpenImage]:
    """Reads the header. Any failure to decode, within the block too, is reported under `name`."""
    try:
        with allowing_photos(), ExitStack() as stack:
            # Given a path, Pillow maps the file into memory, which scrambles a sideways TIFF.
            if isinstance(file, Path) and rule != FULL_DECODE_CROP:
                file = stack.enter_context(file.open("rb"))
            image = stack.enter_context(_opened(file))
            check_pixels(name, image.height, image.width)
            yield image
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{name} is past the limit of {MAX_PIXELS:,} pixels an image. Scale it down."
        ) from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot open {name}: {error.strerror}. Check the path.") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{name} is damaged or not in a known format ({', '.join(_FORMATS)}, HEIF). "
            "Convert, replace or remove it."
        ) from error
    # Pillow's parsers fail on damaged bytes in every way.
    except Exception as error:
        raise InputError(f"Cannot decode {name}: {error}. Replace or remove it.") from error


def _opened(file: ImageFile) -> OpenImage:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        # Registered as a plugin, it would change what `Image.open` does for other code.
        import pillow_heif

        if not isinstance(file, Path):
            file.seek(0)
        try:
            return pillow_heif.HeifImageFile(file)
        except SyntaxError as error:  # This is how a plugin says that the file is not its own.
            raise UnidentifiedImageError from error


def show(image: OpenImage, rendering: Rendering, may_draft: bool = True) -> Shown:
    """Decodes an open image, a large JPEG no more finely than `rendering` needs."""
    size, needed_depth = image.size, None
    decoded: Image.Image = image
    may_draft = may_draft and not published_resize(rendering.rule)
    if rendering.rule == FULL_DECODE_CROP:
        if bit_depths.is_deep_grey(image):
            decoded, needed_depth = bit_depths.from_full_range(image)
    elif bit_depths.is_deep(image):
        decoded, needed_depth = bit_depths.to_eight_bits(image, rendering.bit_depth or 0)
    elif may_draft and image.format in ("JPEG", "MPO") and is_large(size):
        side = _DRAFT_MARGIN * max(rendering.shape[:2])
        image.draft(None, (side, side))
    is_draft = image.size != size and image.format in ("JPEG", "MPO")
    # Loading turns a TIFF upright, and finds EXIF at the end of a PNG.
    image.load()
    turn = _turn(image)
    if turn is not None:
        decoded = decoded.transpose(turn)
    if decoded.has_transparency_data:
        white_sheet = Image.new("RGBA", decoded.size, "white")
        decoded = Image.alpha_composite(white_sheet, decoded.convert("RGBA"))
    return Shown(decoded, _turned(size, turn) if is_draft else decoded.size, needed_depth)


def as_displayed(image: OpenImage, mode: str) -> Image.Image:
    """Returns the whole of an open image in `mode`."""
    whole = Rendering((image.height, image.width, 3), FULL_DECODE_CROP)
    return in_mode(show(image, whole).image, mode)


def displayed_size(image: OpenImage) -> tuple[int, int]:
    """The upright (width, height), from the header alone."""
    return image.size if image.format == "TIFF" else _turned(image.size, _turn(image))


def is_large(size: tuple[int, int]) -> bool:
    return size[0] * size[1] >= LEAST_DRAFTED_PIXELS


def is_stored_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def in_fewest_channels(image: Image.Image) -> Image.Image:
    """Returns the image as greyscale if it shows no colour, and otherwise as RGB."""
    if is_stored_grey(image):
        return in_mode(image, "L")
    image = in_mode(image, "RGB")
    red, green, blue = image.split()
    return red if red.tobytes() == green.tobytes() == blue.tobytes() else image


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also writes the EXIF back, which fails on any tag of odd type."""
    # Pillow fails on damaged EXIF in every way, and a viewer shows such a photo as it is stored.
    with suppress(Exception):
        # The base method, since PNG's own decodes the pixels to look behind them.
        return _TURN_BY_ORIENTATION.get(Image.Image.getexif(image)[ExifTags.Base.Orientation])
    return None


def _turned(size: tuple[int, int], turn: Image.Transpose | None) -> tuple[int, int]:
    return (size[1], size[0]) if turn in _SIDEWAYS else size
