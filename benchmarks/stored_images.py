"""Labelled uint8 images in one small file: exact, or as a sheet of JPEG."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image


def write(path: Path, images: np.ndarray, labels: np.ndarray, jpeg_step: int | None) -> None:
    """Unlike a JPEG quality, one step for all frequencies keeps the finest detail too."""
    if jpeg_step is None:
        return np.savez_compressed(path, images=images, labels=labels)
    count, height, width, channels = images.shape
    side = math.ceil(math.sqrt(count))
    tiles = np.resize(images, (side, side, height, width, channels))
    sheet = tiles.swapaxes(1, 2).reshape(side * height, side * width, channels)
    steps = [[jpeg_step] * 64, [max(jpeg_step - 1, 1)] * 64]  # Errors in hue count more in RGB.
    content = io.BytesIO()
    Image.fromarray(sheet.squeeze()).save(
        content, "JPEG", qtables=steps, subsampling=0, progressive=True
    )
    sheet = np.frombuffer(content.getvalue(), "uint8")
    return np.savez_compressed(path, sheet=sheet, shape=images.shape, labels=labels)


def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path) as stored:
        if "images" in stored:
            return stored["images"], stored["labels"]
        count, height, width, channels = stored["shape"]
        sheet = np.asarray(Image.open(io.BytesIO(stored["sheet"].tobytes())))
        side = len(sheet) // height
        tiles = sheet.reshape(side, height, side, width, channels).swapaxes(1, 2)
        return tiles.reshape(-1, height, width, channels)[:count], stored["labels"]
