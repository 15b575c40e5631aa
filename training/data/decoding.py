"""From an image file to pixels, the same way for training, evaluation and prediction."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from gbn_core.errors import InputError
from gbn_core.pixels import ROUNDING
from training.data.limits import MAX_PIXELS, check_pixels
from training.data.resizing import check_rule
from training.data.resizing import resize as resized
from training.data.split import ImageShape, to_unit_range

ImageFile = Path | IO[bytes]

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".hif"),
)
# Pillow would otherwise go by content alone, and hand PostScript to an interpreter.
_FORMATS = sorted(
    {name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES}
)
_MODE_BY_CHANNELS = {1: "L", 3: "RGB"}

# Pillow's own limit is below what phone cameras produce.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_image(
    path: str | os.PathLike[str], image_shape: ImageShape, resize: str = "crop"
) -> np.ndarray:
    """Returns the file as float32 in [0, 1] of `image_shape`, just as a data source would."""
    check_rule(resize)
    return to_unit_range(decode(Path(path), str(path), image_shape, resize))


def decode(file: ImageFile, name: str, image_shape: ImageShape, rule: str) -> np.ndarray:
    """Returns uint8 pixels of `image_shape`."""
    height, width, channels = image_shape
    mode = mode_for(channels)
    with open_image(file, name) as image:
        fitted = resized(as_displayed(image, mode), height, width, rule)
        return np.asarray(fitted).reshape(image_shape)


def mode_for(channels: int) -> str:
    if channels not in _MODE_BY_CHANNELS:
        raise InputError(
            f"The model takes {channels} channels, and image files give 1 or 3. "
            "Pass the images as arrays in an .npz file."
        )
    return _MODE_BY_CHANNELS[channels]


@contextmanager
def open_image(file: ImageFile, name: str) -> Iterator[Image.Image]:
    """Reads the header. Any failure to decode, within the block too, is reported under `name`."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            check_pixels(name, image.height, image.width)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{name} is past the limit of {MAX_PIXELS:,} pixels an image. Scale it down."
        ) from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot open {name}: {error.strerror}. Check the path.") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{name} is damaged or not in a known format ({', '.join(_FORMATS)}). "
            "Convert, replace or remove it."
        ) from error
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, RuntimeError) as error:
        raise InputError(f"Cannot decode {name}: {error}. Replace or remove it.") from error


def as_displayed(image: Image.Image, mode: str) -> Image.Image:
    """Returns what a viewer shows: upright, 8 bits a channel, transparent parts on white."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's `convert` clips these modes at 255, which turns a 16-bit image white.
    white = 1 if image.mode == "F" else 65535
    values = np.asarray(image, np.float32)
    low, high = values.min(), values.max()
    if not -ROUNDING <= low <= high <= white + ROUNDING:
        raise ValueError(f"its values run from {low:g} to {high:g}, outside [0, {white}]")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
