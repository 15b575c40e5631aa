"""The packaged model is the one that its report and its card describe."""

import hashlib
import json

import numpy as np
import onnxruntime
from PIL import Image

import export.run
import gbn_keras as gbn
from gbn_core.locating import pretrained_file
from gbn_keras.evaluation.evaluate import data_digest
from gbn_keras.evaluation.suites import SUITES
from tests.commands.tools import refused, report
from tests.helpers import ROOT, classes
from training import evaluate, predict
from training.data import load_data

PUBLISHED = ROOT / "benchmarks" / "results" / "pretrained-mnist"


def test_the_published_figures_are_of_this_file_and_the_current_suite():
    content, published = pretrained_file("mnist").read_bytes(), report(PUBLISHED)
    assert len(content) <= 5_000_000
    card = pretrained_file("mnist").with_suffix(".md").read_text()
    assert hashlib.sha256(content).hexdigest() in card
    assert f"{100 * published['union']:.1f}" in card
    assert (published["suite"], published["suite_version"]) == (
        "standard",
        SUITES["standard"].version,
    )
    test = load_data("mnist-sample").test
    test = test.take(slice(published["examples"]))
    images = test.images(slice(None))
    assert published["data_digest"] == data_digest(images, test.labels.astype("int32"))
    clean = np.mean(classes(gbn.models.pretrained("mnist"), images) == test.labels)
    assert clean == published["clean"]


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
