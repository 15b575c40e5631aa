import gzip
import shutil

import numpy as np
import pytest

from gbn_core.errors import InputError
from tests.data.helpers import bytes_of, noise
from training.data import load_data

ARRAYS = {
    "train-images-idx3-ubyte": noise(12, 6, 8),
    "train-labels-idx1-ubyte": np.arange(12, dtype=np.uint8) % 3,
    "t10k-images-idx3-ubyte": noise(4, 6, 8, seed=1),
    "t10k-labels-idx1-ubyte": np.array([2, 0, 1, 1], np.uint8),
}


def encoded(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def save_idx(folder, rename=str, pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in ARRAYS.items():
        (folder / rename(name)).write_bytes(pack(encoded(array)))


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),
        (lambda name: name.replace("-idx", ".idx"), bytes),
        (lambda name: "kmnist-" + name.replace("t10k", "test"), bytes),
    ],
)
def test_idx_files_give_their_arrays(tmp_path, rename, pack):
    save_idx(tmp_path / "set/raw", rename, pack)
    for source in tmp_path / "set", shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set"):
        data = load_data(str(source))
        assert (data.class_names, data.image_shape) == (("0", "1", "2"), (6, 8, 1))
        np.testing.assert_array_equal(bytes_of(data.train)[..., 0], noise(12, 6, 8))
        np.testing.assert_array_equal(bytes_of(data.test)[..., 0], noise(4, 6, 8, seed=1))
        assert data.test.labels.tolist() == [2, 0, 1, 1]


def test_copies_are_listed_and_two_data_sets_are_refused(tmp_path):
    save_idx(tmp_path)
    save_idx(tmp_path, "{}.gz".format, gzip.compress)
    assert set(load_data(str(tmp_path)).left_out) == {f"{name}.gz" for name in ARRAYS}
    (tmp_path / "other-test-labels-idx1-ubyte").write_bytes(encoded(noise(4)))
    with pytest.raises(InputError, match="two different sets of test labels"):
        load_data(str(tmp_path))


def test_only_training_needs_the_training_files(tmp_path):
    save_idx(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    assert len(load_data(str(tmp_path), need_train=False).test) == 4
    with pytest.raises(InputError, match="Add train-labels-idx1-ubyte"):
        load_data(str(tmp_path))


@pytest.mark.parametrize(
    "damage",
    [
        lambda good: b"",
        lambda good: b"<html>Not found</html>",
        lambda good: good[:9],
        lambda good: good[:-1],
        lambda good: good + b"\0",
        lambda good: gzip.compress(good)[:-20],
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    save_idx(tmp_path)
    path = tmp_path / "t10k-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte is damaged"):
        load_data(str(tmp_path))


def test_emnist_is_turned_upright(tmp_path):
    save_idx(tmp_path, "emnist-digits-{}".format)
    upright = noise(12, 6, 8).transpose(0, 2, 1)
    np.testing.assert_array_equal(bytes_of(load_data(str(tmp_path)).train)[..., 0], upright)
