import json
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers, ops
from onnx import helper

import export
import gbn_keras as gbn
from export import run
from gbn_cli.arguments import import_modules
from gbn_cli.loading import load_model
from gbn_core.destination import staged
from gbn_core.errors import InputError
from gbn_core.metadata import Metadata
from gbn_keras import models
from gbn_keras.calling.keras_file import save_keras
from gbn_keras.export import onnx_writer, parity
from gbn_keras.layers.inspection import gated_layers

SHAPE = (16, 18, 3)
IMAGES = np.random.default_rng(1).random((5, *SHAPE), np.float32)
METADATA = Metadata(("cat", "dog", "émeu"), {"l1": 10.0, "linf": 0.3}, "crop", SHAPE, "soft")
WRITERS = {"model.onnx": export.to_onnx, "saved_model": export.to_saved_model}
each_format = pytest.mark.parametrize("name", WRITERS)


def with_distinct_branches(model):
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(random.uniform(0.5, 1.5, weight.shape))
        elif weight.name in ("beta", "moving_mean", "bias"):
            weight.assign(random.normal(0, 0.2, weight.shape))
    return model


def tiny(*tail):
    return keras.Sequential([keras.Input(SHAPE), layers.GlobalAveragePooling2D(), *tail])


def serve(path, images=IMAGES):
    """Runs an export with nothing from this project."""
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(["logits"], {"images": images})[0]
    program = tf.saved_model.load(str(path))
    return program.signatures["serving_default"](images=images)["logits"].numpy()


def predict(loaded, images=IMAGES):
    return loaded.predictor(images.shape[1:]).predict_logits(images)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * max(1, np.abs(expected).max()))


def python(code, folder=None):
    root = str(Path(__file__).parents[1])
    command = [sys.executable, "-P", "-c", f"import sys; sys.path.append({root!r})\n{code}"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A gated LeNet in a run folder, exported by the command."""
    folder = tmp_path_factory.mktemp("run")
    keras.utils.set_random_seed(0)
    classifier = with_distinct_branches(models.lenet(SHAPE, 3, gates="pooled"))
    save_keras(classifier, folder / "model.keras", METADATA)
    flags = ["--onnx", f"{folder}/model.onnx", "--saved-model", f"{folder}/saved_model"]
    assert run.main([str(folder), *flags]) == 0
    return SimpleNamespace(folder=folder, classifier=classifier, logits=classifier(IMAGES).numpy())


@each_format
@pytest.mark.parametrize("count", [1, 5])
def test_exports_give_the_logits_at_any_batch_size(stored, name, count):
    assert_close(serve(stored.folder / name, IMAGES[:count]), stored.logits[:count])


def test_onnx_is_standard_and_describes_itself(stored):
    model = onnx.load(stored.folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {each.domain for each in (*model.graph.node, *model.opset_import)} == {""}
    [images] = onnxruntime.InferenceSession(stored.folder / "model.onnx").get_inputs()
    assert (images.shape, images.type) == (["batch", *SHAPE], "tensor(float)")
    properties = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert properties.pop("gbn_keras_gates") and properties == {
        "gbn_keras_format": 1,
        "class_names": ["cat", "dog", "émeu"],
        "input_range": [0, 1],
        "image_shape": list(SHAPE),
        "resize_rule": "crop",
        "threat": {"l1": 10, "linf": 0.3},
        "gating": "soft",
    }


def test_onnx_transposes_feature_maps_only_on_entry(stored):
    graph = onnx.shape_inference.infer_shapes(onnx.load(stored.folder / "model.onnx")).graph
    transposed = {node.output[0] for node in graph.node if node.op_type == "Transpose"}
    shapes = [
        [size.dim_value for size in value.type.tensor_type.shape.dim[1:]]
        for value in graph.value_info
        if value.name in transposed
    ]
    assert [shape for shape in shapes if shape.count(1) < 2] == [[3, 16, 18]]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("lenet", {"gates": "paper", "gating": "hard"}),
        ("lenet", {"gates": "shared"}),
        ("lenet", {"normalization": "mn"}),
        ("resnet20", {"gated_layers": [0, 7, 18]}),
        ("resnet20", {"gates": "noise", "gated_layers": [0]}),
        ("wide_resnet", {"depth": 10, "width": 1, "gated_layers": [0, 6]}),
    ],
)
def test_architectures_and_gates_export(architecture, options, tmp_path, capfd):
    model = with_distinct_branches(models.ARCHITECTURES[architecture](SHAPE, 3, **options))
    assert_close(serve(export.to_onnx(model, tmp_path / "model.onnx")), model(IMAGES))
    assert capfd.readouterr().out == ""


@each_format
def test_mixed_precision_and_random_layers_export_as_plain_float32(name, tmp_path):
    def build():
        normalize = gbn.GatedBatchNormalization()
        front = [layers.RandomFlip(), layers.Normalization(mean=[0.5, 0.25, 0], variance=[4, 1, 4])]
        front += [layers.Conv2D(4, 3), normalize, layers.Dropout(0.5)]
        return keras.Sequential([keras.Input(SHAPE), *front, layers.Flatten(), layers.Dense(3)])

    exact = with_distinct_branches(build())
    keras.config.set_dtype_policy("mixed_bfloat16")
    mixed = build()
    mixed.set_weights(exact.get_weights())
    assert_close(serve(WRITERS[name](mixed, tmp_path / name)), exact(IMAGES, training=False))
    assert gated_layers(mixed)[0].gate.layers[-1].compute_dtype == "bfloat16"


@each_format
def test_a_saturated_softmax_is_left_out(name, tmp_path):
    model = tiny(layers.Dense(3, "softmax"))
    kernel = np.diag([900, -900, 1]).astype(np.float32)
    model.set_weights([kernel, np.zeros(3)])
    assert_close(serve(WRITERS[name](model, tmp_path / name)), IMAGES.mean((1, 2)) @ kernel)


def test_a_softmax_behind_a_reshape_becomes_log_probabilities(tmp_path):
    model = tiny(layers.Dense(3, "softmax"), layers.Reshape((1, 3)), layers.Flatten())
    assert_close(serve(export.to_onnx(model, tmp_path / "model.onnx")), np.log(model(IMAGES)))


def test_one_sigmoid_becomes_two_logits(tmp_path):
    model = tiny(layers.Dense(1, "sigmoid"))
    logits = serve(export.to_onnx(model, tmp_path / "model.onnx", class_names=["no", "yes"]))
    assert_close(ops.softmax(logits)[:, 1:], model(IMAGES))


def test_gelu_exports(tmp_path):
    model = tiny(layers.Dense(8, "gelu"), layers.Dense(3))
    assert_close(serve(export.to_onnx(model, tmp_path / "model.onnx")), model(IMAGES))


def test_float64_weights_load_but_do_not_export(tmp_path):
    model = tiny(layers.Dense(3, dtype="float64"))
    loaded = load_model(save_keras(model, tmp_path / "model.keras", Metadata()))
    assert_close(predict(loaded, IMAGES), model(IMAGES))
    with pytest.raises(InputError, match="dtype float64"):
        export.to_saved_model(model, tmp_path / "saved_model")


def test_any_image_size_stays_open(tmp_path):
    pooled = [gbn.GatedBatchNormalization(), layers.GlobalAveragePooling2D()]
    model = with_distinct_branches(keras.Sequential([keras.Input((None, None, 3)), *pooled]))
    loaded = load_model(export.to_onnx(model, tmp_path / "model.onnx"))
    assert loaded.image_shape == (None, None, 3)
    assert_close(predict(loaded, IMAGES), model(IMAGES))


def test_a_wrapper_gives_its_classifier_and_threat(tmp_path):
    wrapper = SimpleNamespace(classifier=tiny(), threat=gbn.ThreatModel(l2=2))
    loaded = load_model(export.to_onnx(wrapper, tmp_path / "model.onnx"))
    assert loaded.metadata == Metadata(threat={"l2": 2.0}, image_shape=SHAPE)


def test_a_subclassed_model_with_a_part_called_classifier_exports_whole(tmp_path):
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.classifier = keras.Sequential([layers.Dense(2)])

        def call(self, images):
            return self.classifier(ops.max(images, (1, 2)))

    model = Network()
    expected = model(IMAGES)
    assert_close(serve(export.to_onnx(model, tmp_path / "model.onnx")), expected)


def test_an_open_routing_does_not_leak_into_an_export(stored, tmp_path):
    with gbn.routing(2):
        path = export.to_onnx(stored.classifier, tmp_path / "model.onnx")
    assert_close(serve(path), stored.logits)


def test_probes_near_a_gate_tie_are_not_checked():
    logits = np.tile([3.0, 0.0, 1.0], (12, 1))
    logits[[9, 11], 2] = 3 - 1e-6
    kept = parity.furthest_from_ties([np.tile([1.0, 0.0], (12, 1)), logits], 12)
    assert len(kept) == 6 and not {9, 11} & set(kept)


@pytest.mark.parametrize(
    ("largest", "error", "agrees"),
    [
        (0.01, 9e-5, True),
        (1, 2e-4, False),
        (100, 9e-3, True),
        (100, 2e-2, False),
        (1, np.nan, False),
    ],
)
def test_tolerance_is_absolute_then_relative(largest, error, agrees):
    assert parity.agree(np.array([[largest, error]]), np.array([[largest, 0]])) == agrees


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - ops.mean(x, axis=0), "differ from Keras"),
        (lambda x: x + tf.random.normal(tf.shape(x)), "random at inference"),
        (lambda x: tf.math.lgamma(x + 1), "standard ONNX operators.*Lgamma"),
        (lambda x: x * np.nan, "NaN"),
    ],
)
def test_a_failed_export_leaves_nothing(function, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export.to_onnx(tiny(layers.Lambda(function)), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"shape": SHAPE}, {"class_names": ["one"]}, "3 classes, and 1 class names"),
        ({"shape": SHAPE}, {"class_names": "abc"}, "list of names"),
        ({"shape": SHAPE}, {"threat": {"l3": 1}}, "ThreatModel"),
        ({"shape": SHAPE, "dtype": "int32"}, {}, "int32"),
    ],
)
def test_bad_arguments_are_refused(inputs, options, message, tmp_path):
    model = keras.Sequential([keras.Input(**inputs), layers.GlobalMaxPooling2D()])
    with pytest.raises(InputError, match=message):
        export.to_onnx(model, tmp_path / "model.onnx", **options)


def test_too_many_weights_for_onnx_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "MAX_BYTES", 47)
    with pytest.raises(InputError, match="holds 2 GB"):
        export.to_onnx(tiny(layers.Dense(3)), tmp_path / "model.onnx")


def test_nothing_is_overwritten_even_if_it_appears_meanwhile(tmp_path):
    path = tmp_path / "model.keras"
    with pytest.raises(InputError, match="already exists"), staged(path) as draft:
        draft.write_text("ours")
        path.write_text("theirs")
    for write in (*WRITERS.values(), lambda *given: save_keras(*given, METADATA)):
        with pytest.raises(InputError, match="already exists"):
            write(tiny(), path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("", "keras"), ("saved_model", "saved_model"), ("model.onnx", "onnx")],
)
def test_every_form_loads_with_its_metadata(stored, name, kind):
    loaded = load_model(stored.folder / name)
    assert (loaded.kind, loaded.metadata, loaded.image_shape) == (kind, METADATA, SHAPE)
    assert_close(predict(loaded, np.tile(IMAGES, (14, 1, 1, 1))), np.tile(stored.logits, (14, 1)))
    with pytest.raises(InputError, match="do not fill"):
        predict(loaded, IMAGES[:, 1:])


def test_keras_itself_opens_our_keras_file(stored):
    model = keras.saving.load_model(stored.folder / "model.keras")
    np.testing.assert_array_equal(model(IMAGES), stored.logits)


def test_a_saved_model_is_differentiable(stored):
    def gradient(function):
        images = tf.constant(IMAGES)
        with tf.GradientTape() as tape:
            tape.watch(images)
            loss = function(images)[:, 0]
        return tape.gradient(loss, images)

    loaded = load_model(stored.folder / "saved_model")
    assert_close(gradient(loaded.function), gradient(stored.classifier))


def test_files_that_keras_wrote_load(tmp_path):
    model = tiny(layers.Dense(2))
    expected = model(IMAGES)
    model.save(tmp_path / "plain.keras")
    model.export(tmp_path / "plain", verbose=False)
    for name in ("plain.keras", "plain"):
        loaded = load_model(tmp_path / name)
        assert (loaded.metadata.class_names, loaded.metadata.gating) == (None, None)
        assert_close(predict(loaded, IMAGES), expected)


def write_foreign_onnx(path, **properties):
    graph = helper.make_graph(
        [helper.make_node("ReduceMean", ["x"], ["y"], axes=[1, 2], keepdims=0)],
        "means",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [2, *SHAPE])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [2, 3])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)
    helper.set_model_props(model, properties)
    onnx.save(model, path)
    return path


def test_foreign_onnx_with_a_fixed_batch_takes_any_number_of_images(tmp_path):
    loaded = load_model(write_foreign_onnx(tmp_path / "theirs.onnx", class_names="a, b, c"))
    assert loaded.metadata == Metadata()
    assert_close(predict(loaded, IMAGES), IMAGES.mean((1, 2)))


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"gbn_keras_format": "2"}, "format 2.*Upgrade"),
        ({"gbn_keras_format": "1", "image_shape": "[3]"}, "metadata.*damaged"),
    ],
)
def test_newer_or_damaged_metadata_is_refused(properties, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_model(write_foreign_onnx(tmp_path / "model.onnx", **properties))


@pytest.mark.parametrize("name", ["model.keras", "model.onnx", "saved_model/saved_model.pb"])
def test_a_file_cut_short_is_named(stored, name, tmp_path):
    damaged = tmp_path / Path(name).name
    damaged.write_bytes((stored.folder / name).read_bytes()[:2000])
    path = tmp_path if damaged.suffix == ".pb" else damaged
    with pytest.raises(InputError, match=f"Cannot open {path}"):
        load_model(path)


def test_a_python_lambda_is_never_run_from_a_file(tmp_path):
    tiny(layers.Lambda(lambda x: x + 1)).save(tmp_path / "model.keras")
    with pytest.raises(InputError, match="holds Python code"):
        load_model(tmp_path / "model.keras")


def test_own_layers_load_after_import(tmp_path, monkeypatch, capsys):
    tiny(layers.Identity()).save(tmp_path / "stock.keras")
    with (
        zipfile.ZipFile(tmp_path / "stock.keras") as stock,
        zipfile.ZipFile(tmp_path / "own.keras", "w") as own,
    ):
        config = json.loads(stock.read("config.json"))
        config["config"]["layers"][-1].update(
            module="own_layers", class_name="Double", registered_name="own>Double"
        )
        own.writestr("config.json", json.dumps(config))
        own.writestr("model.weights.h5", stock.read("model.weights.h5"))
    (tmp_path / "own_layers.py").write_text(
        "import keras\n"
        "@keras.saving.register_keras_serializable('own')\n"
        "class Double(keras.Layer):\n"
        "    def call(self, x):\n"
        "        return 2 * x\n"
    )
    monkeypatch.chdir(tmp_path)
    assert run.main(["own.keras", "--onnx", "own.onnx"]) == 2
    assert "--import MODULE" in capsys.readouterr().err
    assert run.main(["own.keras", "--onnx", "own.onnx", "--import", "own_layers"]) == 0
    assert_close(serve(tmp_path / "own.onnx"), 2 * IMAGES.mean((1, 2)))
    with pytest.raises(InputError, match="Cannot import absent_layers"):
        import_modules(["absent_layers"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.keras", "Nothing to write"),
        ("absent.keras --onnx new.onnx", "does not exist"),
        ("saved_model/variables --onnx new.onnx", "is not a model"),
        ("model.onnx --saved-model new", "already an export"),
        ("model.keras --saved-model new --onnx model.onnx", "already exists"),
        ("model.keras --saved-model new.onnx --onnx new.onnx", "its own path"),
        ("model.keras --onnx model.keras/new.onnx", "not a folder"),
    ],
)
def test_the_command_refuses_mistakes(stored, arguments, message, monkeypatch, capsys):
    monkeypatch.chdir(stored.folder)
    assert run.main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(stored.folder.glob("new*"))


def test_the_command_and_onnx_need_no_tensorflow(stored):
    printed = python(
        "import numpy, export.run, gbn_cli.loading\n"
        "model = gbn_cli.loading.load_model('model.onnx')\n"
        "shape = model.image_shape\n"
        "print(model.predictor(shape).predict_logits(numpy.zeros((2, *shape))).shape)\n"
        "print({'tensorflow', 'keras', 'gbn_keras'} & set(sys.modules))",
        stored.folder,
    )
    assert printed.splitlines() == ["(2, 3)", "set()"]
