"""Data that would give a good figure that means nothing."""

from types import SimpleNamespace

import numpy as np
import pytest

from gbn_core.errors import InputError
from gbn_core.metadata import Metadata
from tests.data.helpers import noise, save_folder, save_npz
from training.data import load_data
from training.model_data import data_for
from training.recipes import Recipe
from training.run_data import data_of


def fill(root, *folders):
    names = [f"{folder}/{n}.png" for folder in folders for n in range(20)]
    save_folder(root, names)
    return names


@pytest.mark.parametrize(
    "folders",
    [
        ("images", "masks"),
        ("train/images", "train/masks", "test/images", "test/masks"),
        ("COVID/images", "COVID/masks", "Normal/images", "Normal/masks"),
    ],
)
def test_masks_are_no_class(tmp_path, folders):
    fill(tmp_path, *folders)
    with pytest.raises(InputError, match="segmentation masks"):
        load_data(str(tmp_path))


def test_faces_with_a_mask_are_a_class(tmp_path):
    fill(tmp_path, "mask", "no_mask")
    assert load_data(str(tmp_path)).class_names == ("mask", "no_mask")


def test_a_folder_of_images_to_predict_is_not_taken_for_a_class(tmp_path):
    fill(tmp_path, "cat", "dog", "single_prediction")
    with pytest.raises(InputError, match="unlabelled split"):
        load_data(str(tmp_path))


@pytest.mark.parametrize(("labels", "classes"), [("0 1 -1", ("0", "1")), ("-1 1", ("-1", "1"))])
def test_minus_one_is_a_class_only_beside_one(tmp_path, labels, classes):
    cycle, names = labels.split(), fill(tmp_path, "images")
    rows = [f"{name},{cycle[n % len(cycle)]}" for n, name in enumerate(names)]
    (tmp_path / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    assert load_data(str(tmp_path)).class_names == classes


def test_a_model_of_the_first_release_never_meets_the_files_that_it_trained_on(tmp_path):
    fill(tmp_path, "cat/train", "cat/test", "dog/train", "dog/test")
    metadata = Metadata(("cat", "dog"), None, "center-crop-bilinear", (6, 8, 3))
    model = SimpleNamespace(metadata=metadata, source=SimpleNamespace(input_shape=(6, 8, 3)))
    trained = set(load_data(str(tmp_path), rules=1).train.file_names())
    tested = set(data_for(str(tmp_path), None, model, need_train=False).test.file_names())
    assert tested == set(load_data(str(tmp_path)).test.file_names()) - trained
    assert 0 < len(tested) < 40


def test_a_run_whose_test_is_all_copies_sets_training_images_aside(tmp_path):
    images, labels = noise(20, 6, 8, 3), np.arange(20) % 2
    source = save_npz(tmp_path, x_train=images, y_train=labels, x_test=images, y_test=labels)
    said = []
    data = data_of(Recipe(data=source), None, SimpleNamespace(say=said.append))
    train, test = ({x.tobytes() for x in s.images(slice(None))} for s in (data.train, data.test))
    assert (len(train), len(test), len(train | test)) == (16, 4, 20)
    assert "All 20 test images are copies" in said[0]
