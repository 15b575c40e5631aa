import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from gbn_core.errors import InputError
from tests.data.helpers import bytes_of, noise, save_folder, save_image, save_npz
from training.data import describe_data, digest, hold_out, load_data, require_test, scan

NAMES = [f"{name}/{number}.png" for name in "ab" for number in range(60)]
OWN_SPLIT = [
    f"{side}/{name}/{n}.png" for side in ("train", "test") for name in "ab" for n in (0, 1)
]


def contents(split):
    return set(map(bytes, bytes_of(split)))


def photo(seed):
    return Image.fromarray(noise(6, 8, 3, seed=seed)).resize((1203, 901))


def test_a_set_without_copies_is_split_as_it_always_was(tmp_path):
    save_folder(tmp_path, NAMES)
    now, first = load_data(str(tmp_path)), load_data(str(tmp_path), rules=1)
    assert (digest(now.train), digest(now.test)) == (digest(first.train), digest(first.test))
    assert list(map(digest, hold_out(now.train, 9, 0))) == list(
        map(digest, hold_out(first.train, 9, 0))
    )
    assert (now.notes, now.left_out) == ((), {})


def test_copies_follow_their_original_and_count_once_in_the_test(tmp_path):
    pixels = save_folder(tmp_path, NAMES)
    before = load_data(str(tmp_path))
    for name, image in pixels.items():
        for ending in " (1).png", " (2).bmp", " (3).tif", " (4).ppm":
            save_image(tmp_path / name.replace(".png", ending), image)
    data = load_data(str(tmp_path))
    assert data.test.file_names() == before.test.file_names()
    assert (len(data.train), data.train.count_different()) == (
        5 * len(before.train),
        len(before.train),
    )
    assert list(data.left_out.values()) == ["a copy of a test image"] * 4 * len(data.test)
    assert "600 images hold 120 different pictures" in describe_data(data)
    other = load_data(str(tmp_path), (1, 1), resize="pad", channels=1, need_train=False)
    assert other.test.file_names() == data.test.file_names()

    rest, validation = hold_out(data.train, 10, seed=0)
    assert (len(contents(validation)), len(rest)) == (10, len(data.train) - 50)
    assert contents(rest).isdisjoint(contents(validation))


def test_a_fifth_is_tested_however_often_the_pictures_are_stored(tmp_path):
    for number in range(1000):
        picture = noise(2, 2, seed=number % 200)
        save_image(tmp_path / f"{number % 2}/{number:03}.png", picture)
    data = load_data(str(tmp_path))
    assert 28 <= len(data.test) <= 52
    assert contents(data.test).isdisjoint(contents(data.train))


def test_validation_leaves_each_class_a_picture(tmp_path):
    images = noise(7, 6, 8, 3)[[0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6]]
    train = load_data(save_npz(tmp_path, x_train=images, y_train=np.arange(12) // 6)).train
    rest, validation = hold_out(train, 4, seed=0)
    assert (np.bincount(rest.labels).tolist(), validation.labels.tolist()) == ([6, 2], [1] * 4)


@pytest.mark.parametrize("need_train", [True, False])
def test_an_own_split_loses_the_test_images_that_show_a_training_image(tmp_path, need_train):
    save_folder(tmp_path, OWN_SPLIT)
    grey, exif = noise(6, 8), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(tmp_path / "train/a/sideways.png", np.rot90(grey), exif=exif)
    copies = {
        "test/a/palette.gif": Image.fromarray(grey).convert("P"),
        "test/a/alpha.png": Image.fromarray(grey).convert("RGBA"),
        "test/b/deep.png": grey * np.uint16(257),
    }
    for name, image in copies.items():
        save_image(tmp_path / name, image)
    save_image(tmp_path / "test/a/reshaped.png", grey.reshape(8, 6))
    save_image(tmp_path / "test/a/nearly.png", grey ^ np.eye(6, 8, 7, np.uint8))
    data = load_data(str(tmp_path), need_train=need_train)
    require_test(data)
    assert (set(data.left_out), len(data.test)) == (set(copies), 6)
    assert "among the training images: 3 of 9" in describe_data(data)
    assert "under different classes: 1, such as 'train/a/sideways.png' ('a')" in describe_data(data)


@pytest.mark.parametrize("size", [(16, 16), (400, 400)])
def test_a_large_jpeg_is_compared_by_all_its_pixels(tmp_path, size):
    save_folder(tmp_path, OWN_SPLIT)
    for number in range(4):
        save_image(tmp_path / f"train/a/{number}.jpg", photo(number))
    save_image(tmp_path / "test/a/comment.jpg", photo(0), comment="other metadata")
    save_image(tmp_path / "test/a/progressive.jpg", photo(1), progressive=True)
    save_image(tmp_path / "test/a/converted.bmp", Image.open(tmp_path / "train/a/2.jpg"))
    save_image(tmp_path / "test/a/uncompressed.bmp", photo(3))
    # These differ only within the blocks that a draft averages.
    stripes = np.resize(np.uint8([100, 156]), (1000, 1000))
    save_image(tmp_path / "train/a/stripes.jpg", stripes)
    save_image(tmp_path / "test/a/stripes.jpg", stripes.T)
    for need_train in True, False:
        assert set(load_data(str(tmp_path), size, need_train=need_train).left_out) == {
            f"test/a/{name}" for name in ("comment.jpg", "progressive.jpg", "converted.bmp")
        }


def test_a_large_jpeg_is_decoded_once_and_as_a_draft(tmp_path, monkeypatch):
    for number in range(3):
        save_image(tmp_path / f"test/a/{number}.jpg", photo(number))
    save_image(tmp_path / "test/a/again.jpg", photo(0), comment="other metadata")
    show, decoded = scan.show, []

    def recording(*given, **options):
        shown = show(*given, **options)
        decoded.append(shown.image.size)
        return shown

    monkeypatch.setattr(scan, "show", recording)
    monkeypatch.setattr(scan, "decode", None)
    test = load_data(str(tmp_path), (24, 32), need_train=False).test
    found = bytes_of(test)[test.file_names().index("test/a/1.jpg")]
    assert (decoded, test.count_different()) == ([(151, 113)] * 4, 3)
    expected = photo(1).resize((32, 24), Image.Resampling.BILINEAR)
    assert np.abs(found - np.asarray(expected, float)).mean() < 3


@pytest.mark.parametrize("need_train", [True, False])
@pytest.mark.parametrize("stored", [lambda x: x, lambda x: x / 255])
def test_arrays_lose_their_copies_too(tmp_path, need_train, stored):
    images = noise(6, 6, 8, 3, seed=1)
    images[[1, 4]] = noise(12, 6, 8, 3)[[3, 9]]
    data = load_data(save_npz(tmp_path, x_test=stored(images)), need_train=need_train)
    assert list(data.left_out) == ["x_test[1]", "x_test[4]"]
    np.testing.assert_array_equal(bytes_of(data.test), images[[0, 2, 3, 5]])
    assert len(data.train) == (12 if need_train else 0)


@pytest.mark.parametrize("need_train", [True, False])
def test_data_with_no_true_test_loads_and_is_then_refused(tmp_path, need_train):
    save_folder(tmp_path / "own/train", NAMES[55:65])
    shutil.copytree(tmp_path / "own/train", tmp_path / "own/test")
    for name in NAMES[55:65]:
        save_image(tmp_path / "flat" / name, noise(2, 2, seed=ord(name[0])))
    for folder, count, message in ("own", 10, "Every test image"), ("flat", 0, "not copies"):
        data = load_data(str(tmp_path / folder), need_train=need_train)
        assert len(data.test) == count
        with pytest.raises(InputError, match=message):
            require_test(data)
