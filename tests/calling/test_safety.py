"""Files that touch other files or run code open only with `trust`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import gbn_keras as gbn
from tests.calling.tools import IMAGES, KERNEL, LOGITS, SHAPE, linear


def saved_model(folder, effect=lambda: None, on_backward=lambda: None):
    module = tf.Module()
    module.kernel = tf.Variable(KERNEL)

    @tf.custom_gradient
    def passed(images):
        return tf.identity(images), lambda upstream: (on_backward(), upstream)[1]

    @tf.function(input_signature=[tf.TensorSpec((None, *SHAPE))], autograph=False)
    def serve(images):
        nested = tf.function(lambda: (effect(), tf.constant(0.0))[1], autograph=False)
        zero = tf.cond(tf.reduce_sum(images) >= 0, nested, lambda: 0.0)
        return tf.reshape(passed(images), (-1, 90)) @ module.kernel + zero

    tf.saved_model.save(module, folder, serve)
    return folder


EFFECTS = {
    "WriteFile": lambda path: tf.io.write_file(path, "text"),
    "ReadFile": tf.io.read_file,
    "MatchingFiles": tf.io.matching_files,
    "PrintV2": lambda path: tf.print("text", output_stream=f"file://{path}"),
    "SaveV2": lambda path: tf.raw_ops.SaveV2(
        prefix=path, tensor_names=["a"], shape_and_slices=[""], tensors=[1.0]
    ),
    "RestoreV2": lambda path: tf.raw_ops.RestoreV2(
        prefix=path, tensor_names=["a"], shape_and_slices=[""], dtypes=[tf.float32]
    ),
    "EagerPyFunc": lambda path: tf.py_function(lambda: 0.0, [], tf.float32),
    "PyFuncStateless": lambda path: tf.numpy_function(float, [], tf.float64, stateful=False),
}


@pytest.mark.parametrize("operation", EFFECTS)
def test_a_saved_model_that_reaches_out_is_refused_before_it_runs(operation, tmp_path):
    folder = saved_model(tmp_path / "model", lambda: EFFECTS[operation](str(tmp_path / "mark")))
    with pytest.raises(gbn.InputError, match=f"holds {operation}.*--trust"):
        gbn.wrap(folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_an_effect_in_a_gradient_is_refused(tmp_path):
    folder = saved_model(tmp_path / "model", on_backward=lambda: EFFECTS["SaveV2"]("mark"))
    with pytest.raises(gbn.InputError, match="holds SaveV2"):
        gbn.wrap(folder)


def test_the_models_own_saver_may_not_be_its_signature(tmp_path):
    file = saved_model(tmp_path / "model") / "saved_model.pb"
    stored = SavedModel.FromString(file.read_bytes())
    [graph] = stored.meta_graphs
    graph.signature_def["serving_default"].outputs["more"].name = graph.saver_def.save_tensor_name
    file.write_bytes(stored.SerializeToString())
    with pytest.raises(gbn.InputError, match=r"holds (SaveV2|MergeV2Checkpoints)"):
        gbn.wrap(file.parent)


def test_trust_lets_it_run(tmp_path):
    mark = tmp_path / "mark"
    folder = saved_model(tmp_path / "model", lambda: EFFECTS["WriteFile"](str(mark)))
    np.testing.assert_allclose(gbn.wrap(folder, trust=True)(IMAGES), LOGITS, atol=1e-4)
    assert mark.read_text() == "text"


def test_harmless_effects_need_no_trust(tmp_path):
    def effects():
        tf.debugging.assert_positive(tf.random.uniform([], 1, 2))
        tf.print(end="")

    folder = saved_model(tmp_path / "model", effects)
    np.testing.assert_allclose(gbn.wrap(folder)(IMAGES), LOGITS, atol=1e-4)


def test_a_model_of_tensorflow_1_needs_no_trust(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        images = v1.placeholder("float32", (None, *SHAPE))
        logits = tf.reshape(images, (-1, 90)) @ v1.Variable(KERNEL)
        v1.train.Saver()
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": images}, {"y": logits})
    np.testing.assert_allclose(gbn.wrap(tmp_path / "m")(IMAGES), LOGITS, atol=1e-4)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_lambda_layer_needs_trust(name, tmp_path):
    linear(last=keras.layers.Lambda(lambda x: 2 * x, (3,))).save(tmp_path / name)
    with pytest.raises(gbn.InputError, match=r"Lambda.*--trust"):
        gbn.wrap(tmp_path / name)
    np.testing.assert_allclose(gbn.wrap(tmp_path / name, trust=True)(IMAGES), 2 * LOGITS, atol=1e-4)


def test_a_tflite_file_that_calls_tensorflow_needs_trust(tmp_path):
    folder = saved_model(tmp_path / "model", lambda: EFFECTS["WriteFile"](str(tmp_path / "mark")))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    converter.target_spec.supported_ops.add(tf.lite.OpsSet.SELECT_TF_OPS)
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    with pytest.raises(gbn.InputError, match=r"calls into TensorFlow.*--trust"):
        gbn.wrap(tmp_path / "model.tflite")
    assert not (tmp_path / "mark").exists()
