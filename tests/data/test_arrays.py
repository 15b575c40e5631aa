from pathlib import Path

import numpy as np
import pytest

from gbn_core.errors import InputError
from tests.data.helpers import bytes_of, noise, save_image, save_npz
from training.data import describe_resize, digest, load_data, read_image

MNIST = Path(__file__).parents[3] / "shared/data/mnist.npz"
IMAGES = noise(6, 6, 8, 3, seed=1)
LABELS = np.array([2, 0, 1, 1, 0, 2])


def test_packaged_sample():
    data = load_data("mnist-sample")
    assert (len(data.train), len(data.test), data.image_shape) == (10_000, 1_000, (28, 28, 1))
    assert data.class_names == tuple("0123456789")
    assert data.test.labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
    assert describe_resize(data) is None


@pytest.mark.skipif(not MNIST.exists(), reason="needs all of MNIST")
def test_packaged_sample_is_a_stratified_part_of_mnist():
    sample, full = load_data("mnist-sample"), np.load(MNIST)
    np.testing.assert_array_equal(bytes_of(sample.test), full["x_test"][:1000])
    assert np.abs(np.bincount(sample.train.labels) - np.bincount(full["y_train"]) / 6).max() < 1
    label_of = dict(zip(map(bytes, full["x_train"]), full["y_train"], strict=True))
    assert [label_of[bytes(x)] for x in bytes_of(sample.train)] == sample.train.labels.tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {"x_test": IMAGES / 255},
        {"x_test": IMAGES * np.float32(1 / 255)},
        {"x_test": np.asfortranarray(IMAGES)},
        {"y_test": LABELS[:, None]},
        {"y_test": LABELS.astype(np.uint8)},
        {"y_test": LABELS.astype(np.uint64)},
        {"y_test": LABELS.astype(np.float32)},
        {"y_test": np.eye(3)[LABELS]},
    ],
)
def test_every_storage_form_gives_the_same_examples(tmp_path, changes):
    plain = digest(load_data(save_npz(tmp_path)).test)
    test = load_data(save_npz(tmp_path, **changes)).test
    images = test.images(range(6))
    assert (images.dtype, test.labels.dtype) == (np.float32, np.int32)
    np.testing.assert_allclose(images, IMAGES / 255, atol=1e-7)
    np.testing.assert_array_equal(test.labels, LABELS)
    assert digest(test) == plain


def test_digest_sees_a_pixel_a_label_and_the_order(tmp_path):
    touched = IMAGES.copy()
    touched[5, 5, 7, 2] ^= 1
    changes = [{}, {"x_test": touched}, {"y_test": np.roll(LABELS, 1)}]
    splits = [load_data(save_npz(tmp_path, **change)).test for change in changes]
    assert len({digest(split) for split in [*splits, splits[0].take(slice(None, None, -1))]}) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_test": IMAGES * np.nan}, "x_test in .* contains NaN"),
        ({"x_test": IMAGES * 1.0}, "from 0 to 255.*Divide"),
        ({"x_test": IMAGES / 255 - 0.5}, "from -0.5 to 0.5.*standardisation"),
        ({"x_test": IMAGES.transpose(0, 3, 1, 2)}, r"\(6, 3, 6, 8\).*channels first"),
        ({"x_test": IMAGES.reshape(6, -1)}, r"shape \(6, 144\)"),
        ({"x_test": IMAGES[:0]}, r"shape \(0, 6, 8, 3\)"),
        ({"x_test": IMAGES.astype(np.int64)}, "dtype int64"),
        ({"x_test": IMAGES[:, :5]}, r"\(6, 8, 3\) and test images \(5, 8, 3\)"),
        ({"x_test": IMAGES.astype(object)}, "x_test in .* Python objects"),
        ({"x_train": None, "X": IMAGES}, "lacks x_train; it has y_train, x_test, y_test, X"),
        ({"y_test": LABELS[:5]}, r"6 images and y_test has shape \(5,\)"),
        ({"y_test": LABELS - 1}, "got -1"),
        ({"y_test": LABELS + 0.5}, "got 2.5"),
        ({"y_test": LABELS * 10**12}, "got 2000000000000"),
        ({"y_test": np.full((6, 3), 1 / 3)}, "row 0 is not one-hot"),
        ({"y_test": np.array(list("abcabc"))}, "dtype <U1"),
        ({"y_test": LABELS * 0, "y_train": np.zeros(12)}, "only the class '0'"),
    ],
)
def test_bad_arrays_are_refused_with_what_was_seen(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_data(save_npz(tmp_path, **changes))


@pytest.mark.parametrize(
    "damage", [lambda good: good[:-200], lambda good: good[:500] + bytes(50) + good[550:]]
)
def test_a_damaged_file_is_named(tmp_path, damage):
    path = Path(save_npz(tmp_path))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"data\.npz is damaged"):
        load_data(str(path))


def test_evaluation_needs_no_training_arrays_and_follows_the_model(tmp_path):
    path = save_npz(tmp_path, x_train=None, y_train=None, x_test=IMAGES[..., 0])
    data = load_data(path, class_names=list("dcba"), need_train=False)
    assert (len(data.train), data.class_names, data.image_shape) == (0, tuple("dcba"), (6, 8, 1))
    assert data.train.images([]).shape == (0, 6, 8, 1)
    np.testing.assert_array_equal(data.test.labels, LABELS)
    with pytest.raises(InputError, match="labels up to 2, and the model has 2 classes"):
        load_data(path, class_names=["a", "b"], need_train=False)
    with pytest.raises(InputError, match="1 channels and the model takes 4"):
        load_data(path, channels=4, need_train=False)


@pytest.mark.parametrize("shape", [(4, 4, 3), (9, 5, 1), (6, 8, 1)])
@pytest.mark.parametrize(("stored", "tolerance"), [(IMAGES, 0), (IMAGES / 255, 1.5 / 255)])
def test_arrays_are_resized_as_files_are(tmp_path, shape, stored, tolerance):
    data = load_data(save_npz(tmp_path, x_test=stored), shape[:2], channels=shape[2])
    from_file = read_image(save_image(tmp_path / "first.png", IMAGES[0]), shape)
    np.testing.assert_allclose(data.test.images([0])[0], from_file, atol=tolerance)
    assert f"6x8x3 images are brought to {shape[0]}x{shape[1]}" in describe_resize(data)
