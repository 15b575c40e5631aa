"""The packaged model is the one that its report and its card describe."""

import hashlib
import json
import re

import keras
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import export.run
import gbn_keras as gbn
from benchmarks.manual.packaging import package
from gbn_core.locating import pretrained_file
from gbn_keras.evaluation.suites import SUITES
from gbn_keras.layers.inspection import gated_layers
from tests.commands.tools import refused, report
from tests.helpers import ROOT, classes, flat_weights
from training import evaluate, predict
from training.data import load_data
from training.recipes import read_recipe


def published(name):
    return json.loads((ROOT / "benchmarks" / "results" / f"pretrained-{name}.json").read_text())


@pytest.mark.parametrize(
    ("name", "most_bytes"), [("mnist", 5e6), ("cifar10", 12e6), ("tiny-imagenet", 12e6)]
)
def test_the_published_figures_are_of_this_file_and_the_current_suite(name, most_bytes):
    content, figures = pretrained_file(name).read_bytes(), published(name)
    assert len(content) <= most_bytes
    card = pretrained_file(name).with_suffix(".md").read_text()
    assert hashlib.sha256(content).hexdigest() in card
    assert f"{100 * figures['union']:.1f}" in card
    assert (figures["suite"], figures["suite_version"]) == ("standard", SUITES["standard"].version)
    assert f"{gbn.models.pretrained(name).count_params():,} weights" in card


@pytest.mark.parametrize("name", ["cifar10", "tiny-imagenet", "tiny-imagenet-paper"])
def test_a_photo_models_report_was_made_from_the_packaged_file(name):
    content = pretrained_file(name.removesuffix("-paper")).read_bytes()
    assert published(name)["model_sha256"] == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_the_model_is_gated(name):
    assert gated_layers(gbn.models.pretrained(name))


def test_the_cifar10_model_names_its_classes():
    assert gbn.wrap("pretrained:cifar10").class_names[::3] == ("airplane", "cat", "frog", "truck")


def test_the_deleted_digit_model_says_where_it_is():
    with pytest.raises(gbn.InputError, match=r"git show 5935fd8:\S+/mnist-1\.keras"):
        gbn.models.pretrained("mnist-1")


@pytest.mark.parametrize(
    ("name", "first"),
    [("mnist", "bandnet"), ("cifar10", "resnet18"), ("tiny-imagenet", "resnet18")],
)
def test_a_cards_commands_are_a_chain_from_an_architecture(name, first):
    card = pretrained_file(name).with_suffix(".md").read_text()
    names, folders = zip(*re.findall(r"gbn-train (\S+) .*--out (\S+)", card), strict=True)
    assert [read_recipe(each).model for each in names] == [first, *folders[:-1]]
    assert names[-1] == f"pretrained-{name}"


def test_the_digit_model_has_its_published_clean_accuracy():
    figures = published("mnist")
    test = load_data("mnist-sample").test.take(slice(figures["examples"]))
    images, model = test.images(slice(None)), gbn.models.pretrained("mnist")
    report = gbn.evaluate(model, images, test.labels, gbn.ThreatModel(linf=0.3), "none")
    assert figures["data_digest"] == report.data_digest
    assert np.mean(classes(model, images) == test.labels) == figures["clean"]


def test_the_commands_take_it_by_name(tmp_path, capsys):
    test = load_data("mnist-sample").test
    image = test.images([0])
    Image.fromarray((255 * image[0, ..., 0]).round().astype("uint8")).save(tmp_path / "digit.png")
    assert predict.main(["pretrained:mnist", str(tmp_path / "digit.png")]) == 0
    assert capsys.readouterr().out.split("\t")[1] == str(test.labels[0])

    assert export.run.main(["pretrained:mnist", "--onnx", str(tmp_path / "digits.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "digits.onnx")
    assert session.run(["logits"], {"images": image})[0].argmax() == test.labels[0]
    threat = json.loads(session.get_modelmeta().custom_metadata_map["threat"])
    assert threat == {"l1": 10, "l2": 2, "linf": 0.3}

    flags = ["--data", "mnist-sample", "--suite", "none", "--examples", "20"]
    assert evaluate.main(["pretrained:mnist", *flags, "--out", str(tmp_path / "report")]) == 0
    assert "gbn-evaluate pretrained:mnist" in report(tmp_path / "report")["settings"]["command"]
    assert "mnist" in refused(predict.main, capsys, "pretrained:cats", tmp_path / "digit.png")


def test_a_packaged_model_has_the_runs_weights_rounded_to_float16(tmp_path):
    model = gbn.models.lenet((28, 28, 1), 10)
    model.save(tmp_path / "run.keras")
    package(tmp_path / "run.keras", tmp_path / "packaged.keras")
    found = flat_weights(keras.saving.load_model(tmp_path / "packaged.keras"))
    assert found.dtype == "float32"
    np.testing.assert_array_equal(found, flat_weights(model).astype("float16"))
    assert (tmp_path / "packaged.keras").stat().st_size < 0.75 * (
        tmp_path / "run.keras"
    ).stat().st_size
