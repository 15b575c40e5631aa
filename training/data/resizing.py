"""The rules by which images are brought to a model's size."""

from collections import Counter

import numpy as np
from PIL import Image, ImageOps

from gbn_core.errors import InputError
from gbn_core.pixels import FULL_DECODE_CROP, RESIZE_RULES, is_resize_rule, published_resize
from training.data.request import Request
from training.data.split import Data, ImageShape

_CROPPED = "cropped about the centre to that aspect ratio, then scaled bilinearly"
_DESCRIPTIONS = {
    "crop": _CROPPED,
    "stretch": "scaled bilinearly, each side on its own",
    "pad": "scaled bilinearly to fit, then centred on black",
    FULL_DECODE_CROP: _CROPPED,
}
_LONGEST_DEFAULT_SIDE = 64
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def check_rule(rule: str) -> None:
    if not is_resize_rule(rule):
        raise InputError(f"There is no resize rule {rule!r}. Use {', '.join(RESIZE_RULES)}.")


def resize(image: Image.Image, height: int, width: int, rule: str) -> Image.Image:
    if published := published_resize(rule):
        return published.apply(image, height, width)
    if image.size == (width, height):
        return image
    if rule == "stretch":
        return image.resize((width, height), Image.Resampling.BILINEAR)
    if rule == "pad":
        return _padded(image, height, width)
    return ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)


def _padded(image: Image.Image, height: int, width: int) -> Image.Image:
    # `ImageOps.pad` fails on a strip so thin that its short side rounds to nothing.
    scale = min(width / image.width, height / image.height)
    inner = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    canvas = Image.new(image.mode, (width, height))
    corner = (width - inner[0]) // 2, (height - inner[1]) // 2
    canvas.paste(image.resize(inner, Image.Resampling.BILINEAR), corner)
    return canvas


def resize_array(pixels: np.ndarray, image_shape: ImageShape, rule: str) -> np.ndarray:
    """Resizes one uint8 or float32 image, and turns grey into colour or back if need be."""
    height, width, channels = image_shape
    if pixels.shape[-1] == 3 and channels == 1:
        pixels = _to_grey(pixels)
    planes = [
        resize(Image.fromarray(plane), height, width, rule) for plane in pixels.transpose(2, 0, 1)
    ]
    resized = np.broadcast_to(np.stack([np.asarray(plane) for plane in planes], -1), image_shape)
    return resized if resized.dtype == np.uint8 else resized.clip(0, 1)


def shape_for(request: Request, sizes: Counter[tuple[int, int]], channels: int) -> ImageShape:
    """By default the most common (height, width), scaled down if its longer side passes 64."""
    height, width = max(sizes, key=lambda size: (sizes[size], size))
    scale = min(1, _LONGEST_DEFAULT_SIDE / max(height, width))
    default = max(1, round(height * scale)), max(1, round(width * scale))
    return (*request.size_for((height, width, channels), default), channels)


def describe_resize(data: Data) -> str | None:
    """Returns the sentence that tells the rule, or None if the images are used as stored."""
    if data.resized is None:
        return None
    height, width, channels = data.image_shape
    colour = {1: "greyscale", 3: "RGB"}.get(channels, f"with {channels} channels")
    published = published_resize(data.resize_rule)
    how = published.description if published else _DESCRIPTIONS[data.resize_rule]
    return f"{data.resized} are brought to {height}x{width} {colour}: {how} ({data.resize_rule})."


def _to_grey(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    return (pixels @ _LUMA)[..., None]
