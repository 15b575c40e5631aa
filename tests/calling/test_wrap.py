import subprocess
import sys

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy import special

import gbn_keras as gbn
from gbn_keras.layers.inspection import gated_layers
from tests import helpers
from tests.calling.tools import (
    IMAGES,
    KERNEL,
    LABELS,
    LOGITS,
    MEAN,
    SHAPE,
    STD,
    THREAT,
    channels_first,
    exact_survivors,
    expected_logits,
    linear,
    survivors,
)
from tests.commands.tools import ENVIRONMENT
from training.data import load_data

ONE = KERNEL[:, :1]
Z = expected_logits(IMAGES, ONE)[:, 0]


def close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, atol=tolerance * max(np.abs(expected).max(), 1))


def test_the_model_is_given_scaled_and_standardised_images():
    wrapped = gbn.wrap(linear(), scale=255, mean=MEAN, std=2)
    close(wrapped(IMAGES), expected_logits((IMAGES * 255 - MEAN) / 2))
    pixels = (IMAGES * 255).astype("uint8")
    close(wrapped.predict(pixels, verbose=0), expected_logits((pixels - np.array(MEAN)) / 2))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda: linear((3, 6, 5), kernel=channels_first()), {}),
        (lambda: linear((90,)), {}),
        (lambda: linear((90,), kernel=channels_first()), {"channels_first": True}),
        (lambda: linear(last=lambda z: {"logits": z, "other": -z}), {}),
        (lambda: linear(last=lambda z: [-z, z]), {"output": 1}),
        (lambda: linear(last=lambda z: [layers.Identity(name="a")(z), -z]), {"output": "a"}),
        (lambda: linear(last=lambda z: {"label": ops.argmax(z, 1), "scores": z}), {}),
        (lambda: linear(last=layers.Reshape((1, 1, 3))), {}),
        (lambda: keras.Model({"image": (model := linear()).input}, model.output), {}),
        (lambda: expected_logits, {}),
        (lambda: lambda x: expected_logits(x, channels_first()).tolist(), {"channels_first": True}),
        (lambda: lambda x: ops.reshape(x, (-1, 90)) @ KERNEL, {}),
    ],
)
def test_every_form_of_input_and_output_gives_the_logits(model, options):
    close(gbn.wrap(model(), **options)(IMAGES), LOGITS)


def test_a_model_without_a_channel_axis_takes_images_with_one_or_none():
    model, grey = linear((6, 15)), IMAGES.reshape(-1, 6, 15, 1)
    for images in (grey, grey[..., 0]):
        report = gbn.evaluate(model, images, LABELS, THREAT, "quick")
        assert (report.survives["linf"] == exact_survivors()).all()


def weighted(z):
    blend = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(0.5))
    return blend(layers.Concatenate()([ops.sigmoid(z), ops.sigmoid(2 * z)]))


@pytest.mark.parametrize(
    ("last", "returns", "probability"),
    [
        (None, "logits", special.expit(Z)),
        (ops.sigmoid, "probabilities", special.expit(Z)),
        (lambda z: ops.sigmoid(z)[:, 0], "probabilities", special.expit(Z)),
        (ops.log_sigmoid, "log-probabilities", special.expit(Z)),
        (lambda z: ops.tanh(z / 2) / 2 + 0.5, "probabilities", special.expit(Z)),
        (weighted, "probabilities", (special.expit(Z) + special.expit(2 * Z)) / 2),
        (
            lambda z: layers.Average()([ops.sigmoid(z), ops.sigmoid(2 * z)]),
            "probabilities",
            (special.expit(Z) + special.expit(2 * Z)) / 2,
        ),
    ],
)
def test_one_output_is_read_alike_everywhere(last, returns, probability, tmp_path):
    model = linear(last=last, kernel=ONE)
    close(special.softmax(gbn.wrap(model)(IMAGES), axis=1)[:, 1], probability)
    report = gbn.evaluate(model, IMAGES, Z > 0, THREAT, "pgd")
    exact = exact_survivors(np.stack([0 * Z, Z], 1), np.hstack([0 * ONE, ONE]))
    assert (report.clean, report.to_dict()["convention"]["returns"]) == (1, returns)
    assert (report.survives["linf"] == exact).all()
    session = onnxruntime.InferenceSession(gbn.export.to_onnx(model, tmp_path / "model.onnx"))
    close(special.softmax(session.run(None, {"images": IMAGES})[0], axis=1)[:, 1], probability)
    trainer = gbn.AdversarialModel(model, THREAT, "vanilla")
    trainer.compile("sgd")
    assert trainer.evaluate(IMAGES, Z > 0, verbose=0, return_dict=True)["clean_accuracy"] == 1


@pytest.mark.parametrize(
    ("last", "returns"),
    [
        (lambda z: ops.softmax(300 * z), "probabilities"),
        (lambda z: layers.Flatten()(ops.softmax(300 * z[:, None])), "probabilities"),
        (lambda z: (ops.softmax(z) + ops.softmax(z)) / 2, "probabilities"),
        (ops.log_softmax, "log-probabilities"),
    ],
)
def test_several_outputs_are_read_as_logits(last, returns):
    report = gbn.evaluate(linear(last=last), IMAGES, LABELS, THREAT, "quick")
    assert report.convention["returns"] == returns and f"returns='{returns}'" in str(report)
    assert (report.survives["linf"] == exact_survivors()).all()


def test_a_confident_blend_of_sigmoids_exports(tmp_path):
    model = linear(last=lambda z: (ops.sigmoid(9 * z) + ops.sigmoid(5 * z)) / 2, kernel=ONE)
    session = onnxruntime.InferenceSession(gbn.export.to_onnx(model, tmp_path / "model.onnx"))
    assert (session.run(None, {"images": IMAGES})[0].argmax(1) == (Z > 0)).all()


def test_what_is_stated_wins_and_what_is_guessed_is_printed(capsys):
    model = linear(last=ops.softmax)
    stated = gbn.wrap(model, returns="logits")
    close(stated(IMAGES), special.softmax(LOGITS, axis=1))
    assert capsys.readouterr().err == ""
    assert gbn.evaluate(stated, IMAGES, LABELS, THREAT, "none").convention["guessed"] == []
    close(gbn.wrap(model)(IMAGES), LOGITS)
    assert "returns='probabilities'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: linear(last=lambda z: [z, -z]), {}, "several outputs.*`output=`"),
        (lambda: linear(last=lambda z: [z, -z]), {"output": 2}, "no output 2"),
        (lambda: linear(last=lambda z: ops.argmax(z, 1)), {}, "`returns=`"),
        (lambda: linear(last=lambda z: 0.2 + ops.tanh(z) / 9, kernel=ONE), {}, "`returns=`"),
        (lambda: linear(last=lambda z: 100 * ops.sigmoid(z), kernel=ONE), {}, "`returns=`"),
        (lambda: linear(last=layers.RepeatVector(2)), {}, "score for each class"),
        (linear, {"returns": "probabilities"}, "not probabilities"),
        (linear, {"returns": "probability"}, "Did you mean"),
        (linear, {"mean": (0.5, 0.5)}, "2 numbers.*3 channel"),
        (linear, {"std": (1, 0, 1)}, "positive"),
        (linear, {"mean": "0.5"}, "finite numbers"),
        (linear, {"scale": np.nan}, "finite numbers"),
        (lambda: keras.Model([a := keras.Input((3,)), b := keras.Input((3,))], a + b), {}, "2 inp"),
        (lambda: 3, {}, "got int"),
        (lambda: "absent.onnx", {}, "does not exist"),
        (lambda: gbn.wrap(linear()), {"mean": 0.5}, "wrapped already"),
    ],
)
def test_what_cannot_be_told_or_cannot_be_is_refused(model, options, message):
    with pytest.raises(gbn.InputError, match=message):
        gbn.wrap(model(), **options)


def test_a_wrong_guess_stops_at_the_first_output_that_contradicts_it():
    def model(images):
        is_test_image = (images == IMAGES[0]).all((1, 2, 3))
        return np.where(is_test_image, -3, special.expit(expected_logits(images, ONE)[:, 0]))

    with pytest.raises(gbn.InputError, match="not probabilities"):
        survivors(model, Z > 0)


def test_a_numpy_function_gets_black_box_attacks():
    report = gbn.evaluate(gbn.wrap(expected_logits), IMAGES, LABELS, THREAT, "quick")
    assert {row.access for row in report.attacks} == {"black-box"} and report.union < 1
    assert "only be queried" in report.warnings[0]


@pytest.mark.parametrize("name", ["model.h5", "model.keras", "saved", "fixed"])
def test_files_get_white_box_attacks_through_a_saturated_softmax(name, tmp_path):
    kernel = channels_first(KERNEL * np.tile(STD, 30)[:, None] * 300)
    model = linear((3, 6, 5), layers.Softmax(), kernel)
    if "." in name:
        model.save(tmp_path / name)
    else:
        spec = tf.TensorSpec((5 if name == "fixed" else None, 3, 6, 5))
        model.export(tmp_path / name, input_signature=[spec], verbose=False)
    wrapped = gbn.wrap(tmp_path / name, std=STD)
    assert (survivors(wrapped, suite="pgd") == survivors(linear(), suite="pgd")).all()


def test_a_wrapped_model_trains_converts_saves_and_exports(tmp_path):
    stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Flatten()]
    own = keras.Sequential([keras.Input(SHAPE), *stack, layers.Dense(3, "softmax")])
    wrapped = gbn.wrap(own, mean=MEAN, std=STD)
    gated = gbn.convert(wrapped, 2)
    close(gated(IMAGES), before := wrapped(IMAGES))
    model = gbn.AdversarialModel(gated, THREAT, gbn.methods.GBN(steps=1))
    model.compile("sgd")
    model.fit(IMAGES, LABELS, verbose=0)
    after = gated(IMAGES)
    assert len(gated_layers(gated)) == 1 and not np.allclose(before, after, atol=1e-3)
    gated.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(IMAGES), after)
    session = onnxruntime.InferenceSession(gbn.export.to_onnx(model, tmp_path / "model.onnx"))
    close(session.run(None, {"images": IMAGES})[0], after)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_evaluation_and_export_leave_the_users_layers_alone(policy, tmp_path):
    seen = set()

    class Watcher(keras.Layer):
        def call(self, x):
            if model.built:
                seen.update(("call" in vars(e), e.dtype_policy.name) for e in model.layers)
            return x

    keras.config.set_dtype_policy(policy)
    model = keras.Sequential([layers.Conv2D(2, 3), Watcher(), layers.Flatten(), layers.Dense(3)])
    model.build((None, *SHAPE))
    survivors(model, suite="pgd")
    gbn.export.to_onnx(model, tmp_path / "model.onnx")
    assert seen == {(False, policy)}


@pytest.mark.parametrize("limit", [1, 5])
@pytest.mark.slow
def test_batch_size_bounds_what_the_model_is_given(limit):
    sizes = set()

    def model(images):
        note = tf.numpy_function(lambda x: sizes.add(len(x)) or np.float32(0), [images], "float32")
        return ops.reshape(images + tf.reshape(note, ()), (-1, 90)) @ KERNEL

    gbn.evaluate(model, IMAGES[:7], LABELS[:7], THREAT, "quick", batch_size=limit)
    for kind in (gbn.attacks.SPSA, gbn.attacks.NAttack):
        kind("linf", 0.01, steps=2, samples=8, batch_size=limit)(model, IMAGES, LABELS)
    assert max(sizes) == limit


def test_tensor_float_32_is_off_while_a_model_is_evaluated():
    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, set()
    survivors(lambda x: seen.add(is_on()) or ops.reshape(x, (-1, 90)) @ KERNEL, suite="pgd")
    assert seen == {False} and is_on()


def test_rounding_past_the_range_is_clipped_and_more_is_refused(tmp_path):
    images = IMAGES.copy()
    images[0, 0, 0] = 1 + 2e-7, -1e-7, 0
    report = gbn.evaluate(linear(), images, LABELS, THREAT, "pgd")
    assert (report.adversarial["linf"].min(), report.adversarial["linf"].max()) == (0, 1)
    np.savez(tmp_path / "data.npz", x_test=images, y_test=LABELS)
    assert load_data(str(tmp_path / "data.npz"), need_train=False).test.images([0]).max() == 1
    with pytest.raises(gbn.InputError, match="range from"):
        gbn.evaluate(linear(), images * 1.01, LABELS, THREAT, "none")


def test_absent_classes_are_a_warning_unless_chance_explains_them():
    images = np.tile(IMAGES[LABELS == 0], (3, 1, 1, 1))
    many, few = (
        gbn.evaluate(linear(), each, np.zeros(len(each)), THREAT, "none")
        for each in (images, images[:2])
    )
    assert "1 of the model's 3 classes" in many.warnings[0] and "class 1, 2" in few.notes[0]
    assert few.warnings == []


def test_export_works_beside_the_users_own_export_and_training(tmp_path):
    for name in ("export.py", "training.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module was imported')")
    (tmp_path / "script.py").write_text(
        "import gbn_keras as gbn\n"
        "path = gbn.export.to_onnx(gbn.models.lenet((16, 16, 1), 2), 'model.onnx')\n"
        "print(gbn.wrap(path).input_shape)"
    )
    command = [sys.executable, "script.py"]
    result = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.stdout == "(None, 16, 16, 1)\n", result.stderr


def test_wrapping_leaves_statistics_alone_that_every_call_would_move():
    class AlwaysTraining(keras.layers.BatchNormalization):
        def call(self, inputs, training=None):
            return super().call(inputs, training=True)

    norm = AlwaysTraining()
    gbn.wrap(helpers.dense_net(norm), scale=255)
    assert not norm.moving_mean.numpy().any()


def test_an_export_says_how_it_read_a_single_output(tmp_path, capsys):
    gbn.export.to_saved_model(helpers.dense_net(None, 1), tmp_path / "model")
    assert "returns='logits'" in capsys.readouterr().err


@pytest.mark.parametrize("loss", ["binary_crossentropy", keras.losses.MeanSquaredError()])
def test_a_loss_for_one_output_is_not_broadcast_over_the_two_logits(loss):
    classifier = gbn.wrap(helpers.dense_net(None, 1, activation="sigmoid"), mean=0.5)
    images, labels = helpers.batch(num_classes=2)
    with pytest.raises(gbn.InputError, match="two logits"):
        helpers.compiled(classifier, "vanilla", loss=loss).fit(images, labels[:, None], verbose=0)


def test_images_of_several_sizes_are_refused():
    images = [np.zeros(helpers.SHAPE), np.zeros((3, 4, 1))]
    with pytest.raises(gbn.InputError, match="one shape"):
        gbn.evaluate(helpers.dense_net(), images, [0, 1], helpers.THREAT)
