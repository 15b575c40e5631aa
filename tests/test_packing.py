"""The record of large images: its size, and that it loses no figure and no example."""

import errno
import fcntl
import json
import os
import sqlite3

import numpy as np
import pytest

import gbn_keras as gbn
from gbn_keras.calling.wrapped import classifier_of
from gbn_keras.evaluation import packing
from gbn_keras.evaluation.record import Record
from tests.helpers import lengths
from tests.linear import linear_classifier

SHAPE = (106, 104, 3)
VALUES = int(np.prod(SHAPE))
THREAT = gbn.ThreatModel.for_images(SHAPE)
_random = np.random.default_rng(0)
IMAGES = _random.integers(0, 256, (4, *SHAPE)).astype("float32") / 255
KERNEL = (_random.laplace(size=(VALUES, 3)) / 100).astype("float32")
KERNEL -= KERNEL.mean(0)


def classes(images):
    return (images.reshape(len(images), -1).astype("float64") @ KERNEL).argmax(1)


@pytest.fixture(scope="module")
def problem():
    return gbn.wrap(linear_classifier(KERNEL, np.zeros(3), SHAPE)), IMAGES, classes(IMAGES)


def bytes_a_value(folder):
    query = "SELECT SUM(LENGTH(point)) FROM examples"
    [[total]] = sqlite3.connect(folder / "record.sqlite").execute(query)
    return total / IMAGES.size


def test_a_small_record_has_the_same_figures_and_valid_examples(problem, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(packing, "MOST_VALUES_KEPT_EXACT", VALUES)
        exact = gbn.evaluate(*problem, THREAT, "pgd", record=tmp_path / "exact")
    small = gbn.evaluate(*problem, THREAT, "pgd", record=tmp_path / "small")
    assert small.to_dict() == exact.to_dict() and set(small.by_norm.values()) == {0}
    assert (
        bytes_a_value(tmp_path / "small")
        < 5e5 / (224 * 224 * 3)
        < bytes_a_value(tmp_path / "exact")
    )
    for norm, found in small.adversarial.items():
        np.testing.assert_array_equal(small.smallest_radius[norm], exact.smallest_radius[norm])
        np.testing.assert_array_equal(classes(found), exact.predictions[norm])
        assert (lengths(norm, found, IMAGES) <= small.smallest_radius[norm]).all()
        assert 0 <= found.min() < found.max() <= 1
    fewer = gbn.evaluate(
        problem[0], IMAGES[:2], problem[2][:2], THREAT, "pgd", record=tmp_path / "small"
    )
    np.testing.assert_array_equal(fewer.adversarial["l2"], small.adversarial["l2"][:2])

    # What is kept exact is what format 1 held.
    header = tmp_path / "exact" / "record.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format": 1}))
    again = gbn.evaluate(*problem, THREAT, "pgd", record=tmp_path / "exact")
    np.testing.assert_array_equal(again.adversarial["l2"], exact.adversarial["l2"])
    assert json.loads(header.read_text())["format"] == 2


@pytest.mark.parametrize("eight_bit", [False, True])
def test_an_example_that_coarser_steps_would_undo_is_kept_exact(eight_bit):
    images = IMAGES.reshape(4, -1)
    found = (
        np.roll(images, 1, axis=0) if eight_bit else images * np.float32(0.99) + np.float32(0.003)
    )

    def only_those(points):
        is_one = (points.reshape(len(points), 1, -1) == found).all(2).any(1)
        return np.stack([5.0 * ~is_one, 5.0 * is_one], 1)

    classifier = classifier_of(gbn.BlackBox(only_those), IMAGES).replace(is_eight_bit=eight_bit)
    packed = packing.packed_examples(classifier, "l2", images, np.zeros(4), found, np.ones(4))
    np.testing.assert_array_equal(list(map(packing.unpacked, packed, images)), found)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_without_locks_a_record_needs_a_locked_folder(tmp_path, monkeypatch, number):
    def refusing(*arguments):
        raise OSError(number, os.strerror(number))

    folder = tmp_path / "what? 100% #1"
    monkeypatch.setattr(fcntl, "lockf", refusing)
    with pytest.raises(gbn.InputError, match="no POSIX locks"):
        Record(folder)
    first, second = (Record(folder, is_folder_locked=True) for _ in range(2))
    first.add_images(["digest"])
    assert [path.name for path in tmp_path.iterdir()] == [folder.name]
    first.close()
    second.close()
    with pytest.raises(gbn.InputError, match=r"lost its record\.json"):
        Record(folder, is_folder_locked=True)
