from dataclasses import replace

import numpy as np
import pytest

from gbn_core.errors import InputError
from tests.data.helpers import noise, save_folder
from training.data import Split, load_data
from training.data.batches import batches

IMAGES = noise(201, 5, 6, 3)
SPLIT = Split(IMAGES.__getitem__, np.arange(201), np.arange(201, dtype=np.int32), (5, 6, 3))


def joined(dataset):
    return [np.concatenate(part) for part in zip(*dataset, strict=True)]


def test_an_epoch_has_every_example_once():
    dataset = list(batches(SPLIT, 100, seed=0, epoch=0))
    assert [len(labels) for _, labels in dataset] == [100, 100, 1]
    images, labels = joined(dataset)
    assert (images.dtype, labels.dtype) == (np.float32, np.int32)
    assert sorted(labels) == list(range(201))
    np.testing.assert_allclose(images, IMAGES[labels] / 255, atol=1e-7)


def test_order_depends_on_seed_and_epoch():
    settings = [(0, 0), (0, 0), (0, 1), (1, 0)]
    orders = [tuple(joined(batches(SPLIT, 100, seed=s, epoch=e))[1]) for s, e in settings]
    assert orders[0] == orders[1]
    assert len(set(orders)) == 3


def test_start_gives_the_tail_and_reads_nothing_else():
    seen = []

    def read(positions):
        seen.extend(positions)
        return IMAGES[positions]

    settings = {"seed": 3, "epoch": 2, "crop": 2, "flip": True, "erase": 0.5}
    images, labels = joined(batches(SPLIT, 50, **settings))
    tail_images, tail_labels = joined(batches(replace(SPLIT, read=read), 50, start=3, **settings))
    np.testing.assert_array_equal(tail_images, images[150:])
    np.testing.assert_array_equal(tail_labels, labels[150:])
    assert sorted(seen) == sorted(labels[150:])
    assert not list(batches(SPLIT, 50, start=5, **settings))


def test_augmentation_draws_every_shift_and_mirror_and_nothing_else():
    image = IMAGES[0] / np.float32(255)
    padded = np.zeros((7, 8, 3), np.float32)
    padded[1:6, 1:7] = image
    shifts = [padded[top : top + 5, left : left + 6] for top in range(3) for left in range(3)]
    copies = SPLIT.take([0] * 300)
    images, _ = joined(batches(copies, 10, seed=0, epoch=0, crop=1, flip=True))
    assert {x.tobytes() for x in images} == {x.tobytes() for x in [*shifts, *np.flip(shifts, 2)]}


@pytest.mark.parametrize("share", [0.25, 1.0])
def test_erasing_blackens_one_rectangle_in_its_share_of_the_images(share):
    white = np.full((1000, 40, 60, 3), 255, np.uint8)
    split = Split(white.__getitem__, np.arange(1000), np.zeros(1000, np.int32), white.shape[1:])
    images, _ = joined(batches(split, 100, seed=0, epoch=0, erase=share))
    black = images[..., 0] == 0
    rows, columns = black.any(axis=2), black.any(axis=1)
    assert images.dtype == np.float32
    assert np.all(images == 1 - (rows[:, :, None] & columns[:, None])[..., None])
    for lines in (rows, columns):
        assert np.diff(lines, prepend=False, append=False).sum(axis=1).max() == 2
        assert lines.any(axis=0).all()
    areas = black.mean(axis=(1, 2))
    assert np.mean(areas > 0) == pytest.approx(share, abs=0.04)
    assert areas[areas > 0].mean() == pytest.approx((0.02 + 0.33) / 2, abs=0.02)


def test_damage_found_mid_epoch_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("training.data.cache.MOST_BYTES", 0)
    save_folder(tmp_path, ["train/a/0.png", "train/b/0.png", "test/a/0.png"])
    train = load_data(str(tmp_path)).train
    (tmp_path / "train/b/0.png").write_text("junk")
    with pytest.raises(InputError, match=r"^\S+b/0\.png is damaged.*it\.$"):
        list(batches(train, 2, seed=0, epoch=0))
