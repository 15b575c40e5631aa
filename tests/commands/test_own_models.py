"""The commands on other people's models."""

import shlex

import keras
import numpy as np
import onnxruntime
import pytest
from keras import layers, ops
from PIL import Image
from scipy import special

from export import run as export
from tests.calling.test_onnx_gradients import linear_steps, step, write
from tests.calling.tools import IMAGES, KERNEL, MEAN, SHAPE, STD, expected_logits, linear
from tests.commands.tools import refused, report
from training import evaluate, predict, run
from training.cluster import Cluster

PIXELS = (IMAGES * 255).round().astype("uint8")
LOGITS = expected_logits((PIXELS / 255 - MEAN) / STD)
FLAGS = ["--mean", *map(str, MEAN), "--std", *map(str, STD)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = LOGITS.argmax(1)
    np.savez("data.npz", x_train=PIXELS ^ 1, y_train=labels, x_test=PIXELS, y_test=labels)
    Image.fromarray(PIXELS[0]).save("first.png")
    write(tmp_path / "model.onnx", linear_steps(step("Softmax")))
    linear(last=lambda z: [-z, ops.softmax(z)]).save("two.keras")
    linear((90,), layers.Softmax()).save("flat.h5")
    return tmp_path


@pytest.mark.parametrize("model", ["model.onnx", "two.keras --output 1", "flat.h5"])
def test_evaluate_and_predict_read_a_model_alike(folder, model, capsys):
    common = [*model.split(), *FLAGS]
    options = ["--data", "data.npz", "--linf", "0.01", "--suite", "pgd"]
    assert evaluate.main([*common, *options, "--out", "a"]) == 0
    found = report(folder / "a")
    assert found["clean"] == 1 > found["union"] and found["convention"]["mean"] == list(MEAN)
    assert "returns='probabilities'" in capsys.readouterr().out
    assert "probabilities" in (folder / "a" / "report.html").read_text()
    assert evaluate.main(shlex.split(found["settings"]["command"])[1:]) == 0
    assert report(folder / "DIR")["norms"] == found["norms"]
    assert "preprocessing" in refused(
        evaluate.main, capsys, *common, "--scale", 2, *options, "--out", "a"
    )

    assert predict.main(["--image-size", "6x5", *common, "first.png"]) == 0
    best = special.softmax(LOGITS[0])
    assert capsys.readouterr().out == f"first.png\t{best.argmax()}\t{best.max():.3f}\n"


def test_predict_reads_a_blend_of_sigmoids(folder, capsys):
    linear(last=lambda z: (ops.sigmoid(z) + ops.sigmoid(z)) / 2, kernel=KERNEL[:, :1]).save(
        "b.keras"
    )
    assert predict.main(["b.keras", "first.png"]) == 0
    share = special.expit(expected_logits(PIXELS[:1] / 255)[0, 0])
    assert (
        capsys.readouterr().out == f"first.png\t{int(share > 0.5)}\t{max(share, 1 - share):.3f}\n"
    )


def test_an_export_holds_the_standardisation(folder):
    assert export.main(["two.keras", *FLAGS, "--output", "1", "--onnx", "new.onnx"]) == 0
    [logits] = onnxruntime.InferenceSession("new.onnx").run(
        None, {"images": PIXELS / np.float32(255)}
    )
    np.testing.assert_allclose(logits, LOGITS, atol=1e-3)


def test_fine_tuning_keeps_the_convention(folder):
    flags = "--data data.npz --linf 0.01 --method vanilla --epochs 1 --suite none --out run"
    tuning = ["--model", "two.keras", "--output", "1", "--learning-rate", "1e-9", *FLAGS]
    assert run.main(["default", *tuning, *flags.split()]) == 0
    assert report(folder / "run")["clean"] == 1
    [logits] = onnxruntime.InferenceSession("run/model.onnx").run(
        None, {"images": PIXELS / np.float32(255)}
    )
    np.testing.assert_allclose(logits, LOGITS, atol=1e-3)
    assert run.main(["--out", "run", "--resume", "--epochs", "2"]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("two.keras", "--output"),
        ("model.onnx --mean 1 2", "2 numbers"),
        ("model.onnx --std 0", "positive"),
        ("model.onnx --mean red", "--mean"),
        ("code.h5", "holds Python code"),
        ("only.weights.h5", "holds weights and no model"),
    ],
)
def test_mistakes_get_one_line_and_leave_no_folder(folder, arguments, message, capsys):
    keras.Sequential([keras.Input(SHAPE), layers.Lambda(lambda x: x[:, 0, 0])]).save("code.h5")
    linear().save_weights("only.weights.h5")
    options = ["--data", "data.npz", "--linf", "0.01", "--out", "out"]
    assert message in refused(evaluate.main, capsys, *arguments.split(), *options)
    assert not (folder / "out").exists()


def test_a_built_in_architecture_takes_no_preprocessing(capsys, tmp_path):
    assert "model of your own" in refused(run.main, capsys, "--mean", 0.5, "--out", tmp_path / "a")


def test_an_unused_gpu_is_pointed_out_unless_it_was_hidden(tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "gpu_details", lambda self: [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Cluster().unused_gpu() is None
    (tmp_path / "nvidia-smi").touch(0o755)
    assert "make gpu" in Cluster().unused_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Cluster().unused_gpu() is None
