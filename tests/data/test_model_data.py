from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gbn_core.metadata import Metadata
from tests.data.helpers import bytes_of, save_folder, save_image, save_npz
from training import predict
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


@pytest.mark.parametrize(
    ("facts", "flags", "white", "share"),
    [
        ({"resize_rule": "pad", "bit_depth": 12}, [], 4095, 0.5),
        ({}, ["--resize", "pad"], 1023, 0.5),
        ({}, [], 1023, 1),
    ],
)
def test_prediction_reads_a_lone_file_as_training_did(tmp_path, capsys, facts, flags, white, share):
    """The model's first logit is the mean brightness less a half, and its second is zero."""
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["x"], ["flat"]),
            helper.make_node("Gemm", ["flat", "w", "b"], ["y"]),
        ],
        "mean",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 8, 8, 1])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", 2])],
        [
            numpy_helper.from_array(np.float32([[1 / 64, 0]] * 64), "w"),
            numpy_helper.from_array(np.float32([-0.5, 0]), "b"),
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, Metadata(image_shape=(8, 8, 1), **facts).to_properties())
    onnx.save(model, tmp_path / "m.onnx")
    path = save_image(tmp_path / "a.png", np.full((4, 8), 819, np.uint16))
    assert predict.main([str(tmp_path / "m.onnx"), str(path), *flags]) == 0
    said = capsys.readouterr()
    expected = 1 / (1 + np.exp(-abs(share * 819 / white - 0.5)))
    assert float(said.out.split()[-1]) == pytest.approx(expected, abs=0.002)
    assert ("10-bit" in said.err) == (not facts)
