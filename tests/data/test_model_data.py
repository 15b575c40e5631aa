from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gbn_core.metadata import Metadata
from tests.data.helpers import bytes_of, save_folder, save_image, save_npz
from training.model_data import data_for


def model_with(**facts):
    metadata = Metadata(image_shape=(6, 8, 3), **facts)
    return SimpleNamespace(metadata=metadata, path="m", source=SimpleNamespace(input_shape=None))


@pytest.mark.parametrize(
    ("stored", "asked", "used"),
    [(None, None, "crop"), ("pad", None, "pad"), ("pad", "crop", "crop")],
)
def test_the_resize_rule_is_the_models_unless_one_is_asked_for(tmp_path, stored, asked, used):
    model = model_with(resize_rule=stored)
    assert data_for(save_npz(tmp_path), None, model, resize=asked).resize_rule == used


@pytest.mark.parametrize(
    ("known", "expected"), [("ba", "ba"), ("cba", "ab"), ("xy", "ab"), ("01", "ab")]
)
def test_fine_tuning_follows_the_model_only_on_its_own_classes(tmp_path, known, expected):
    save_folder(tmp_path, [f"{name}/{n}.png" for name in "ab" for n in range(3)])
    data = data_for(str(tmp_path), None, model_with(class_names=tuple(known)), own_classes=True)
    assert data.class_names == tuple(expected)
    for split in data.train, data.test:
        assert [expected[at] for at in split.labels] == [name[0] for name in split.file_names()]


@pytest.mark.parametrize(("known", "expected"), [("zyx", "zyx"), ("xy", "012"), ("wxyz", "012")])
def test_bare_numbers_are_the_models_classes_if_as_many(tmp_path, known, expected):
    model = model_with(class_names=tuple(known))
    assert data_for(save_npz(tmp_path), None, model, own_classes=True).class_names == tuple(
        expected
    )


def test_dark_files_are_evaluated_at_the_depth_that_the_model_stores(tmp_path):
    save_image(tmp_path / "test/a/dark.png", np.full((6, 8), 819, np.uint16))
    stored = Metadata.from_properties(Metadata(bit_depth=12).to_properties(), Path("m"))
    data = data_for(str(tmp_path), None, model_with(bit_depth=stored.bit_depth), need_train=False)
    assert bytes_of(data.test).max() == 51
