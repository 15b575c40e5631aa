"""The images, labels and preprocessing that `gbn-evaluate` settles on for other people's models."""

import json
import shlex
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from onnx import helper, numpy_helper

import gbn_keras as gbn
from gbn_cli.loading import load_model
from gbn_core.errors import InputError
from gbn_core.metadata import Metadata
from gbn_core.migrations import DataRules
from gbn_core.preprocessing import Preprocessing
from tests.calling.test_deployed import onnx_file, tflite_file
from tests.calling.tools import IMAGES, KERNEL
from tests.commands.tools import refused, report
from tests.data.helpers import save_image
from training import audit as auditing
from training import evaluate
from training.data import load_data
from training.reporting import settings

COLOURS = np.array(
    [(0.6, 0.4, 0.3), (0.3, 0.4, 0.6), (0.4, 0.6, 0.4), (0.7, 0.7, 0.6), (0.2, 0.2, 0.2),
     (0.5, 0.5, 0.45), (0.9, 0.8, 0.7), (0.75, 0.5, 0.35)]
)  # fmt: skip
NAMES = ["ant", "bee", "cat", "dog", "elk", "fox", "gnu", "hen"]
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
CAFFE = {"scale": 255, "mean": (103.939, 116.779, 123.68), "bgr": True}
COMMAND = ["m.onnx", "--data", "data", "--linf", "4/255", "--suite", "none"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_model(nodes, weights, sides=(8, 8), metadata=None):
    graph = helper.make_graph(
        [helper.make_node(op, inputs.split(), [output]) for op, inputs, output in nodes],
        "model",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 3, *sides])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", len(weights["b"])])],
        [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata.to_properties() if metadata else {})
    onnx.save(model, "m.onnx")


def nearest_colour(colours, **options):
    colours = np.asarray(colours)
    nodes = [("GlobalAveragePool", "x", "p"), ("Flatten", "p", "f")]
    weights = {"w": 20 * colours.T, "b": -10 * (colours**2).sum(1)}
    save_model([*nodes, ("Gemm", "f w b", "y")], weights, **options)


def photos(names=NAMES, colours=COLOURS, count=4, size=(8, 8)):
    random = np.random.default_rng(0)
    for name, colour in zip(names, colours, strict=False):
        for number in range(count):
            pixels = colour + random.normal(0, 0.03, (*size, 3))
            save_image(Path("data", name, f"{number}.png"), np.uint8(255 * pixels.clip(0, 1)))


def audited(source="data", resize=None, path="m.onnx", **stated):
    model = load_model(path, Preprocessing(**stated))
    return auditing.Audit.of(model, source, None, resize, DataRules.CURRENT, True)


def accuracy(audit):
    test, predictor = audit.data.test, audit.model.predictor(audit.data.image_shape)
    return (predictor.outputs(test.images(slice(None))).argmax(1) == test.labels).mean()


def as_seen(scale=1, mean=0, std=1, bgr=False):
    return ((COLOURS[:, ::-1] if bgr else COLOURS) * scale - mean) / std


@pytest.mark.parametrize(
    "convention",
    [{}, {"scale": 255}, {"mean": (0.5,), "std": (0.5,)}, IMAGENET, CAFFE, {"bgr": True}],
)
def test_the_usual_preprocessing_is_found_out(convention):
    photos()
    nearest_colour(as_seen(**convention))
    audit = audited()
    np.testing.assert_allclose(
        audit.model.preprocessing.standardized(COLOURS), as_seen(**convention), atol=1e-4
    )
    assert ("found out" in audit.findings[0]) == bool(convention) and not audit.warnings


def test_an_imagenet_model_needs_less_evidence_against_the_unit_range():
    """Of 20 images, [0, 1] gets one fewer right, which would prove nothing about another model."""
    colours = np.random.default_rng(0).normal(0, 0.3, (1000, 3)) + 99
    colours[[0, 999]] = [(-0.8, -0.8, -0.8), (1, 1, 1)]
    nearest_colour(colours, sides=(128, 128))
    for number, level in enumerate([*range(10), *range(240, 249), 60]):
        folder = "n01440764" if number < 10 or level == 60 else "n15075141"
        save_image(Path("data", folder, f"{number}.png"), np.full((4, 4, 3), level, "uint8"))
    audit = audited()
    assert accuracy(audit) == 1 and audit.model.preprocessing.mean is not None


def test_what_is_stated_wins_and_is_doubted():
    photos()
    nearest_colour(as_seen(**IMAGENET))
    audit = audited(scale=1)
    assert audit.model.preprocessing == Preprocessing(scale=1)
    assert "may take ImageNet's" in audit.warnings[0]


def test_a_model_that_knows_nothing_keeps_its_pixels_and_labels():
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (200, 8, 8, 3), "uint8")
    np.savez("d.npz", x_test=images, y_test=random.random(200) < 0.1)
    nearest_colour([(0.1, 0.1, 0.1), (0.5, 0.5, 0.5)])
    assert audited("d.npz").model.preprocessing == Preprocessing()


def test_a_model_of_whole_photos_gets_them_whole():
    nodes = [("GlobalMaxPool", "x", "p"), ("Flatten", "p", "f"), ("Gemm", "f w b", "y")]
    save_model(nodes, {"w": [[0, 5]] * 3, "b": [0, -9]})
    for number in range(20):
        pixels = np.full((18, 36, 3), 40 + number, "uint8")
        pixels[6:12, slice(0, 7) if number % 4 == 1 else slice(14, 22)] += 195 * np.uint8(
            number % 2
        )
        save_image(Path("data", ["clear", "spot"][number % 2], f"{number}.png"), pixels)
    audit = audited()
    assert (audit.data.resize_rule, accuracy(audit)) == ("stretch", 1)
    assert accuracy(audited(resize="crop", scale=1)) == 0.75


def test_open_sides_get_the_images_own_size_within_memory(monkeypatch):
    photos(count=1, size=(90, 120))
    nearest_colour(COLOURS, sides=("height", "width"))
    assert audited().data.image_shape == (90, 120, 3)
    monkeypatch.setattr(auditing, "MOST_PIXELS", 45 * 60)
    audit = audited()
    assert audit.data.image_shape == (45, 60, 3) and "--image-size" in audit.warnings[0]


@pytest.mark.parametrize("facts", [{"resize_rule": "stretch"}, {"threat": {"linf": 0.1}}])
def test_only_a_model_that_we_trained_is_kept_to_the_test_fifth(facts):
    photos(count=10)
    nearest_colour(COLOURS)
    assert len(audited().data.test) == 80
    nearest_colour(COLOURS, metadata=Metadata(tuple(NAMES), **facts))
    model = load_model("m.onnx", Preprocessing(channels_first=True))
    audit = auditing.Audit.of(model, "data", None, None, DataRules.CURRENT, True)
    assert audit.data.test.file_names() == load_data("data").test.file_names()
    assert "only the fifth" in audit.findings[-1]


@pytest.mark.parametrize(
    ("names", "outputs", "count", "message"),
    [
        (NAMES, COLOURS[[0, 1, 2, 4, 3, 5, 6, 7]], 4, "'dog' is output 4, 'elk' is output 3"),
        (NAMES, 255 * np.roll(COLOURS, 3, 0), 4, "'ant' is output 3"),
        (list("01234567"), [(9, 9, 9), *COLOURS], 1, r"offset of \+1"),
        (list("12345678"), [*COLOURS, (9, 9, 9)], 1, "offset of -1"),
        (["10", "11", "12", "13", "6", "7", "8", "9"], COLOURS, 1, "sorted as text"),
    ],
)
def test_an_order_that_fits_far_better_stops_it(names, outputs, count, message):
    photos(names, count=count)
    nearest_colour(outputs)
    with pytest.raises(InputError, match=f"{message}.*--classes"):
        audited()


@pytest.mark.parametrize(("source", "right"), [("data", 0), ("data", 1), ("d.npz", 1)])
def test_classes_that_were_merely_counted_are_refused(source, right):
    colours = np.random.default_rng(0).random((40, 3))
    shown = colours[[*range(right), *np.random.default_rng(1).permutation(28) + 12][:12]]
    photos(map(str, range(12)), shown, count=1)
    images = np.broadcast_to(np.uint8(255 * shown)[:, None, None], (12, 8, 8, 3))
    np.savez("d.npz", x_test=images, y_test=np.arange(12))
    nearest_colour(colours)
    with pytest.raises(InputError, match=f"gets {right} of 12 images right"):
        audited(source)


def test_an_export_that_was_made_without_its_preprocessing_gets_it():
    photos()
    nearest_colour(as_seen(**IMAGENET), metadata=Metadata(tuple(NAMES)))
    assert accuracy(audited(channels_first=True)) == 1


@pytest.mark.parametrize(
    ("convention", "calibrated"),
    [
        ({"scale": 255}, (0, 150)),
        ({"scale": 255, "bgr": True}, (0, 255)),
        ({"scale": 255, "mean": CAFFE["mean"][::-1]}, (-124, 151)),
    ],
)
def test_a_quantised_input_only_hints_at_the_preprocessing(convention, calibrated):
    photos(NAMES[:6], COLOURS[:6])
    colours = np.float32(as_seen(**convention)[:6])

    @tf.function(input_signature=[tf.TensorSpec((1, 8, 8, 3))])
    def logits(images):
        return -tf.reduce_sum(tf.abs(tf.reduce_mean(images, (1, 2))[:, None] - colours), 2)

    levels = np.linspace(*calibrated, 20, dtype="float32")[:, None, None, None]
    images = levels * np.ones((8, 8, 3), "float32")
    path = tflite_file(Path("m.tflite"), logits.get_concrete_function(), tf.uint8, images)
    assert accuracy(audited(path=path)) == 1


def test_bytes_cannot_be_standardised():
    path = onnx_file(Path("m.onnx"), KERNEL, kind=onnx.TensorProto.UINT8)
    with pytest.raises(InputError, match="takes uint8 inputs"):
        gbn.wrap(path, **IMAGENET)


def test_a_surrogate_with_an_input_of_bytes_keeps_its_scale():
    path = onnx_file(Path("m.onnx"), KERNEL, kind=onnx.TensorProto.UINT8)
    surrogate = evaluate._helper(path, Preprocessing(**IMAGENET), trust=False)
    np.testing.assert_allclose(surrogate.function(IMAGES), gbn.wrap(path)(IMAGES))


def test_gradients_that_are_zero_count_as_none(capsys):
    """The mean of two saturated softmaxes, as in an ensemble."""
    photos(count=1)
    nodes = [("GlobalAveragePool", "x", "p"), ("Flatten", "p", "f"), ("Gemm", "f w b", "z")]
    nodes += [("Softmax", "z", "s"), ("Add", "s s", "t"), ("Div", "t two", "y")]
    save_model(nodes, {"w": 2e5 * COLOURS.T, "b": -1e5 * (COLOURS**2).sum(1), "two": 2})
    command = [*COMMAND, "--suite", "pgd", "--require", "union=0", "--out", "a"]
    assert "no usable gradients" in refused(evaluate.main, capsys, *command)
    assert evaluate.main([*command, "--black-box"]) == 0
    assert report(Path("a"))["is_black_box"] and not report(Path("a"))["is_complete"]
    assert evaluate.main(command) == 3


def test_a_suite_that_cannot_pass_a_rounding_passes_no_requirement(capsys):
    photos(count=1)
    nodes = [("Mul", "x levels", "m"), ("Round", "m", "r"), ("GlobalAveragePool", "r", "p")]
    nodes += [("Flatten", "p", "f"), ("Gemm", "f w b", "y")]
    save_model(nodes, {"w": 20 * COLOURS.T / 255, "b": -10 * (COLOURS**2).sum(1), "levels": 255})
    command = [*COMMAND, "--require", "union=0", "--suite"]
    assert evaluate.main([*command, "pgd"]) == 3
    assert "no gradient to follow" in capsys.readouterr().out
    assert evaluate.main([*command, "quick"]) == 0


def test_the_command_says_what_it_found_and_can_be_repeated(capsys):
    photos(NAMES[2:], COLOURS[2:])
    nearest_colour(as_seen(**CAFFE)[::-1])
    assert "--classes" in refused(evaluate.main, capsys, *COMMAND)
    Path("names.txt").write_text("\n".join(NAMES[:0:-1]))
    assert "7 names" in refused(evaluate.main, capsys, *COMMAND, "--classes", "names.txt")
    Path("names.txt").write_text("\n".join(NAMES[::-1]))
    assert evaluate.main([*COMMAND, "--classes", "names.txt"]) == 0
    said, found = capsys.readouterr().out, report(Path("report-m-data"))
    assert said.startswith("Preprocessing was found out") and "'cat' is 5" in said
    assert (found["clean"], found["examples"], found["convention"]["bgr"]) == (1, 24, True)
    assert evaluate.main(shlex.split(found["settings"]["command"])[1:]) == 0
    assert all(report(Path("DIR"))[key] == found[key] for key in ("data_digest", "convention"))


def test_work_of_an_earlier_release_keeps_its_images(monkeypatch):
    photos(count=10)
    nearest_colour(COLOURS)
    with monkeypatch.context() as patch:
        patch.setattr(settings, "finds_out", lambda folder: False)
        assert evaluate.main([*COMMAND, "--out", "a", "--examples", "5"]) == 0
    assert "finds_out" not in json.loads(Path("a", "settings.json").read_text())
    assert evaluate.main([*COMMAND, "--out", "a"]) == 0
    assert report(Path("a"))["examples"] == len(load_data("data").test) < 40


def test_a_file_without_gradients_needs_the_flag(capsys, monkeypatch):
    from gbn_keras.calling.onnx_model import OnnxSource

    monkeypatch.setattr(OnnxSource, "gradient_obstacle", lambda *_: "it has an unknown operator")
    photos(count=1)
    nearest_colour(COLOURS)
    command = [
        *COMMAND,
        "--suite",
        "quick",
        "--examples",
        "2",
        "--require",
        "union=0",
        "--out",
        "a",
    ]
    line = refused(evaluate.main, capsys, *command)
    assert "unknown operator" in line and "--black-box" in line and not Path("a").exists()
    assert evaluate.main([*command, "--black-box"]) == 0
    assert report(Path("a"))["is_black_box"] and not report(Path("a"))["is_complete"]
    assert evaluate.main([*command, "--black-box", "--examples", "4", "--minutes", "1e-6"]) == 3


def test_trust_reaches_the_model_and_its_helpers():
    photos(count=1)
    keras.utils.set_random_seed(0)
    pooled = keras.layers.Lambda(lambda x: x[:, 0, 0])
    keras.Sequential([keras.Input((8, 8, 3)), pooled, keras.layers.Dense(8)]).save("code.keras")
    command = ["code.keras", *COMMAND[1:], "--surrogate", "code.keras", "--out", "a"]
    assert evaluate.main(command) == 2 and evaluate.main([*command, "--trust"]) == 0
    assert "--trust" in report(Path("a"))["settings"]["command"]


def test_one_answer_for_everything_passes_no_requirement(capsys):
    images = np.random.default_rng(0).integers(0, 256, (50, 8, 8, 3), "uint8")
    np.savez("d.npz", x_test=images, y_test=np.arange(50) == 7)
    nearest_colour([(0.5, 0.5, 0.5), (9, 9, 9)])
    command = [*COMMAND, "--data", "d.npz", "--require", "clean=0.9"]
    assert "one class" in refused(evaluate.main, capsys, *command, status=3)
