"""Runs and models that exist keep their data. The digests are from the code of commit 5935fd8."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from gbn_core.errors import InputError
from gbn_core.migrations import DataRules
from tests.data.helpers import noise, save_image, save_npz, tiff
from training.data import digest, hold_out, load_data, read_image

FIRST_RULE = "center-crop-bilinear"


def pattern(number, *shape):
    return (np.arange(np.prod(shape)) ** 2 * (2 * number + 1) % 251).astype("uint8").reshape(shape)


def write_mixed(root):
    """Copies, deep files, a sideways photo, transparency, and several sizes."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for n in range(30):
        save_image(root / f"a/{n}.png", pattern(n % 10, 9, 12, 3))
        save_image(root / f"b/{n}.png", pattern(n, 9, 12).astype("uint16") * 16)
        save_image(root / f"c/{n}.png", pattern(n, 20, 7, 4), exif=exif)
        (root / f"c/{n}.tif").write_bytes(tiff(pattern(n + 40, 9, 12) * np.uint16(257), 16, 0))


def digests(data):
    rest, validation = hold_out(data.train, 9, seed=3)
    return [digest(split)[:12] for split in (data.train, data.test, rest, validation)]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (None, ["6ed09de43dca", "dfa6bb7594cb", "754198f5d66b", "f7d7de19f047"]),
        ((5, 5), ["875aefd9e15d", "398bbd4884b5", "7b645763f123", "a1d4c69609f6"]),
    ],
)
def test_split_order_and_pixels_are_kept(tmp_path, size, expected):
    write_mixed(tmp_path)
    data = load_data(str(tmp_path), size, rules=1)
    assert (digests(data), data.resize_rule, data.left_out) == (expected, FIRST_RULE, {})
    assert (
        digest(load_data(str(tmp_path), size, rules=1, need_train=False).test)[:12] == expected[1]
    )


def test_no_file_is_skipped_and_no_copy_left_out(tmp_path):
    assert len(load_data(save_npz(tmp_path, x_test=noise(6, 6, 8, 3)), rules=1).test) == 6
    write_mixed(tmp_path / "set")
    (tmp_path / "set/a/empty.png").touch()
    with pytest.raises(InputError, match=r"empty\.png"):
        load_data(str(tmp_path / "set"), rules=1)


def test_a_released_model_is_tested_on_its_own_split_less_the_copies(tmp_path):
    write_mixed(tmp_path)
    first = load_data(str(tmp_path), rules=1)
    trained = {image.tobytes() for image in first.train.images(slice(None))}
    images = dict(zip(first.test.file_names(), first.test.images(slice(None)), strict=True))
    unseen = [name for name, image in images.items() if image.tobytes() not in trained]
    assert 0 < len(unseen) < len(images)
    data = load_data(str(tmp_path), resize=FIRST_RULE, need_train=False)
    assert data.test.file_names() == unseen
    np.testing.assert_array_equal(data.test.images(slice(None)), [images[name] for name in unseen])
    padded = load_data(str(tmp_path), resize="pad", rules=DataRules.FIRST_SPLIT, need_train=False)
    assert padded.test.file_names() == unseen


def test_a_released_models_large_photos_are_decoded_in_full(tmp_path):
    path = save_image(tmp_path / "a.jpg", noise(1000, 1000, 3))
    expected = np.asarray(Image.open(path).resize((40, 40), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(
        np.rint(255 * read_image(path, (40, 40, 3), FIRST_RULE)), expected
    )
