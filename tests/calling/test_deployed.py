"""Models as they are deployed: with uint8 or BGR inputs, as TFLite files, or from Keras 2."""

import json
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from onnx import TensorProto, helper, numpy_helper

import gbn_keras as gbn
from gbn_core.onnx_file import OnnxFile
from gbn_core.published import class_names_in
from gbn_keras.calling.wrapped import classifier_of
from tests.calling.tools import (
    IMAGES,
    KERNEL,
    LABELS,
    LOGITS,
    MEAN,
    SHAPE,
    STD,
    channels_first,
    expected_logits,
    linear,
)

PIXELS = (IMAGES * 255).round().astype("uint8")
LEVEL_LOGITS = expected_logits(PIXELS / 255)


def onnx_file(path, kernel, shape=SHAPE, kind=TensorProto.FLOAT, name="x", properties=None):
    nodes = [
        helper.make_node("Cast", [name], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["floats"], ["flat"]),
        helper.make_node("MatMul", ["flat", "kernel"], ["y"]),
    ]
    ends = [[helper.make_tensor_value_info(name, kind, ["n", *shape])]]
    ends += [[helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 3])]]
    graph = helper.make_graph(nodes, "g", *ends, [numpy_helper.from_array(kernel, "kernel")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, properties or {})
    onnx.save(model, path)
    return path


def traced(dtype="float32", batch=None, last=tf.identity, unit=1):
    def logits(images):
        return last(tf.reshape(tf.cast(images, "float32"), (-1, 90)) @ (KERNEL / unit))

    return tf.function(logits).get_concrete_function(tf.TensorSpec((batch, *SHAPE), dtype))


def tflite_file(path, function, quantized=None, calibration=None):
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    if quantized:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([each[None]] for each in calibration)
        converter.inference_input_type = converter.inference_output_type = quantized
    path.write_bytes(converter.convert())
    return path


def of_bytes(form, folder):
    if form == "onnx":
        return onnx_file(folder / "model.onnx", KERNEL / 255, kind=TensorProto.UINT8)
    if form == "tflite":
        return tflite_file(folder / "model.tflite", traced("uint8", unit=255))
    if form == "saved_model":
        tf.saved_model.save(tf.Module(), folder, traced("uint8", unit=255))
        return folder
    if form == "pt2":
        torch = pytest.importorskip("torch")
        from tests.calling.test_torch import dense

        module = torch.nn.Sequential(torch.nn.Flatten(), dense())
        module.register_forward_pre_hook(lambda module, inputs: inputs[0] / 255)
        example = torch.tensor(PIXELS[:2]).permute(0, 3, 1, 2).contiguous()
        torch.export.save(torch.export.export(module, (example,)), folder / "model.pt2")
        return folder / "model.pt2"
    layers = [keras.Input(SHAPE, dtype="uint8"), keras.layers.Rescaling(1 / 255), linear()]
    if form == "sequential":
        return keras.Sequential(layers)
    return keras.Model(layers[0], layers[2](layers[1](layers[0])))


def assert_follows_the_kernel(model, share=1.0):
    """One step of a gradient attack moves each value as the closed form says."""
    attack = gbn.attacks.PGD("linf", 4 / 255, steps=1, step_size=4 / 255, random_start=False)
    logits = np.asarray(model(PIXELS))
    chances = np.exp(logits - logits.max(1, keepdims=True))
    chances = chances / chances.sum(1, keepdims=True) - np.eye(3)[logits.argmax(1)]
    moves = (attack(model, PIXELS, logits.argmax(1)) - PIXELS / 255).reshape(-1, 90)
    moved = np.abs(moves).max(1) > 1e-3
    assert moved.mean() > 0.8
    assert (np.sign(moves) == np.sign(chances @ KERNEL.T))[moved].mean() >= share - 0.02


@pytest.mark.parametrize(
    "form", ["onnx", "tflite", "saved_model", "pt2", "sequential", "functional"]
)
def test_a_uint8_input_gets_whole_levels_and_gradients(form, tmp_path):
    wrapped = gbn.wrap(of_bytes(form, tmp_path))
    np.testing.assert_allclose(wrapped(IMAGES), LEVEL_LOGITS, atol=1e-4)
    assert classifier_of(wrapped, IMAGES).is_eight_bit
    assert_follows_the_kernel(wrapped)


@pytest.mark.parametrize("batch", [None, 1])
def test_a_tflite_file_gives_the_logits_behind_its_softmax(batch, tmp_path):
    wrapped = gbn.wrap(tflite_file(tmp_path / "m.tflite", traced(batch=batch, last=tf.nn.softmax)))
    np.testing.assert_allclose(wrapped(IMAGES), LOGITS, atol=1e-4)
    assert_follows_the_kernel(wrapped)


@pytest.mark.parametrize(
    ("dtype", "stated"), [(tf.uint8, {}), (tf.uint8, {"scale": 255}), (tf.int8, {})]
)
def test_a_quantised_tflite_file_gets_what_it_was_calibrated_for(dtype, stated, tmp_path):
    signed = np.random.default_rng(0).uniform(-1, 1, (200, *SHAPE)).astype("float32")
    path = tflite_file(tmp_path / "model.tflite", traced(batch=1), dtype, signed)
    wrapped = gbn.wrap(path, **stated)
    np.testing.assert_allclose(wrapped(IMAGES), expected_logits(2 * IMAGES - 1), atol=0.3)
    assert_follows_the_kernel(wrapped, 0.95)


def test_a_tflite_file_brings_the_labels_that_are_packed_into_it(tmp_path):
    path = tflite_file(tmp_path / "model.tflite", traced())
    assert gbn.wrap(path).class_names is None
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels-de.txt", "Katze\nAmeise\nBiene\n")
        archive.writestr("labels.txt", "cat\r\nant\r\nbee\r\n")
    wrapped = gbn.wrap(path)
    assert tuple(wrapped.class_names) == ("cat", "ant", "bee")
    np.testing.assert_allclose(wrapped(IMAGES), LOGITS, atol=1e-4)


def test_a_damaged_tflite_file_is_named(tmp_path):
    (tmp_path / "model.tflite").write_bytes(b"not a model")
    with pytest.raises(gbn.InputError, match=r"model\.tflite, which is damaged"):
        gbn.wrap(tmp_path / "model.tflite")


def test_bgr_and_names_last_through_saving_and_export(tmp_path):
    expected = expected_logits((255 * IMAGES[..., ::-1] - MEAN) / STD)
    names = ("ant", "bee", "cat")
    wrapped = gbn.wrap(linear(), 255, MEAN, STD, bgr=True, class_names=list(names))
    wrapped.save(tmp_path / "model.keras")
    gbn.export.to_onnx(wrapped, tmp_path / "model.onnx")
    for each in (wrapped, gbn.wrap(tmp_path / "model.keras"), gbn.wrap(tmp_path / "model.onnx")):
        np.testing.assert_allclose(each(IMAGES), expected, atol=0.05)
        assert tuple(each.class_names) == names
    assert gbn.evaluate(wrapped, IMAGES, LABELS, gbn.ThreatModel(linf=0.1), "none").convention[
        "bgr"
    ]


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"class_names": ["ant", "bee"]}, "3 classes, and 2 class names"),
        ({"class_names": "ant"}, "list of names"),
        ({"bgr": "yes"}, "True or False"),
        ({"trust": "no"}, "True or False"),
    ],
)
def test_a_wrong_argument_is_named(stated, message):
    with pytest.raises(gbn.InputError, match=message):
        gbn.wrap(linear(), **stated)


def test_an_input_past_the_pixel_limit_is_refused():
    model = keras.Sequential([keras.Input((10**6, 10**6, 3)), keras.layers.GlobalMaxPool2D()])
    with pytest.raises(gbn.InputError, match="1000000x1000000, past the limit"):
        gbn.wrap(model)


@pytest.mark.parametrize(("side", "size"), [(64, 128), (224, 8), (1000, 1)])
def test_large_images_go_in_small_batches(side, size, monkeypatch):
    monkeypatch.setattr("gbn_keras.backend.uses_cpu_kernels", lambda: True)
    means = gbn.wrap(gbn.BlackBox(lambda x: x[:, 0, 0]), returns="logits")
    assert classifier_of(means, np.zeros((1, side, side, 3), "float32")).batch_size == size


@pytest.mark.parametrize(
    ("stored", "names"),
    [
        ({"names": "{0: 'ant', 1: \"bee's\"}"}, ("ant", "bee's")),
        ({"id2label": '{"1": "bee", "0": "ant"}'}, ("ant", "bee")),
        ({"labels": '["ant", "bee"]'}, ("ant", "bee")),
        ({"id2label": {0: "LABEL_0", 1: "LABEL_1"}}, None),
        ({"names": "{1: 'ant', 2: 'bee'}", "classes": "2", "labels": "open('x')"}, None),
    ],
)
def test_class_names_as_other_tools_store_them(stored, names):
    assert class_names_in(stored) == names


@pytest.mark.parametrize("name", ["pixel_values", "x"])
def test_the_config_beside_an_export_from_transformers_is_followed(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate("abc"))}))
    settings = {"image_mean": MEAN, "image_std": STD, "resample": 3, "crop_pct": 0.875}
    settings["size"] = {"shortest_edge": 224}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    path = onnx_file(tmp_path / "model.onnx", channels_first(), (3, 6, 5), name=name)
    found, logits = OnnxFile(path).metadata, gbn.wrap(path)(IMAGES)
    if name == "x":
        assert (found.class_names, found.resize_rule) == (None, None)
        np.testing.assert_allclose(logits, LOGITS, atol=1e-4)
    else:
        assert (found.class_names, found.resize_rule) == (tuple("abc"), "crop:0.875:bicubic:floor")
        np.testing.assert_allclose(logits, expected_logits((IMAGES - MEAN) / STD), atol=1e-4)


def test_a_file_of_keras_2_gives_the_outputs_that_it_gave_there(tmp_path):
    """Keras 2 wrote the file, and its own inputs and outputs were added to it.

    It has nested and partly frozen models, operators as layers, and slashes in names.
    """
    path = Path(__file__).parents[1] / "fixtures" / "keras-2.h5"
    with h5py.File(path) as file:
        images, expected = file["images"][:], file["outputs"][:]
    gbn.wrap(path).save(tmp_path / "model.keras")
    for each in (path, tmp_path / "model.keras"):
        np.testing.assert_allclose(gbn.wrap(each)(images), expected, atol=1e-4)
