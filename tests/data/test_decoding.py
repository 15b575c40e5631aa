import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

from gbn_core.errors import InputError
from tests.data.helpers import noise, save_image
from training.data import read_image

GREY = noise(6, 8)
RGB = np.stack([GREY] * 3, axis=-1)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.bmp", GREY),
        ("rgb.png", RGB),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("alpha.png", Image.fromarray(RGB).convert("RGBA")),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA")),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK")),
        ("16-bit.png", GREY.astype(np.uint16) * 257),
        ("16-bit.pgm", GREY.astype(np.uint16) * 257),
        ("float.tif", GREY / np.float32(255)),
    ],
)
def test_every_mode_gives_the_same_pixels(tmp_path, name, image, channels):
    pixels = read_image(save_image(tmp_path / name, image), (6, 8, channels))
    assert pixels.dtype == np.float32
    np.testing.assert_array_equal(pixels, RGB[..., :channels] / np.float32(255))


def test_transparent_parts_are_white(tmp_path):
    ink = np.zeros((1, 3, 4), np.uint8)
    ink[..., 3] = [0, 51, 255]
    pixels = read_image(save_image(tmp_path / "ink.png", ink), (1, 3, 1))
    np.testing.assert_allclose(pixels.ravel(), [1, 0.8, 0])


@pytest.mark.parametrize("suffix", ["png", "webp", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_rotated_photos_are_turned_upright(tmp_path, orientation, turns, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(tmp_path / f"a.{suffix}", np.rot90(RGB, turns), exif=exif, lossless=True)
    np.testing.assert_allclose(read_image(path, (6, 8, 3)), RGB / 255, atol=1e-7)


def test_the_rule_is_a_centre_crop_and_antialiased_bilinear_scaling(tmp_path):
    wide = noise(16, 32, 3)
    pixels = read_image(save_image(tmp_path / "wide.png", wide), (4, 4, 3))
    expected = tf.image.resize(wide / 255, (4, 8), antialias=True)[:, 2:6]
    np.testing.assert_allclose(pixels, expected, atol=1 / 255)


def test_unusable_files_are_named(tmp_path):
    save_image(tmp_path / "postscript.png", RGB, format="EPS")
    save_image(tmp_path / "raw.tif", GREY.astype(np.float32))
    for name, message in [
        ("absent.png", "Cannot open .*absent.png"),
        ("postscript.png", "postscript.png is damaged or not in a known format"),
        ("raw.tif", r"raw.tif: its values run from .* outside \[0, 1\]"),
    ]:
        with pytest.raises(InputError, match=message):
            read_image(tmp_path / name, (6, 8, 3))


def test_pillow_is_left_as_other_code_set_it(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    path, filters = save_image(tmp_path / "a.png", noise(8, 8, 3)), list(warnings.filters)
    with ThreadPoolExecutor(4) as threads:
        images = list(threads.map(lambda _: read_image(path, (8, 8, 3)), range(40)))
    np.testing.assert_allclose(images[-1], noise(8, 8, 3) / 255, atol=1e-7)
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == (10, filters)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(path)


def test_importing_changes_nothing_in_pillow():
    code = (
        "from PIL import Image\n"
        "before = Image.MAX_IMAGE_PIXELS, dict(Image.registered_extensions())\n"
        "import training.data\n"
        "assert before == (Image.MAX_IMAGE_PIXELS, Image.registered_extensions())\n"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


def test_a_phones_heic_is_read_upright(tmp_path):
    upright = np.kron(noise(2, 1, 3), np.ones((32, 32, 1), "uint8"))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = pillow_heif.from_pillow(Image.fromarray(np.rot90(upright)))
    sideways.save(tmp_path / "photo.HEIC", exif=exif.tobytes(), quality=-1)
    assert np.abs(read_image(tmp_path / "photo.HEIC", (64, 32, 3)) - upright / 255).mean() < 0.02
