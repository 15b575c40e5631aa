import keras
import numpy as np
import pytest
import tensorflow as tf

import gbn_keras as gbn
from tests.helpers import FixedBatch, batch, compiled, flat_weights

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU"),
]
SHAPE = (16, 16, 3)


def test_the_whole_step_is_one_program_on_the_device():
    """XLA refuses a step that needs the host, and a host transfer would show in its program."""
    model = compiled(gbn.models.lenet(SHAPE, 3), gbn.methods.GBN(steps=2))
    data = tuple(map(tf.constant, batch(16, SHAPE)))
    step = tf.function(model.train_step, jit_compile=True)
    assert "GPU" in step(data)["loss"].device
    program = step.experimental_get_compiler_ir(data)(stage="hlo")
    assert "while" in program and "is_host_transfer=true" not in program
    assert model.jit_compile and all(
        "GPU" in weight.value.device for weight in model.classifier.weights
    )


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_agrees_with_float32(policy):
    updates = []
    for each in ("float32", policy):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(each)
        classifier = gbn.models.lenet(SHAPE, 3)
        before = flat_weights(classifier)
        compiled(classifier, FixedBatch()).fit(*batch(64, SHAPE), batch_size=64, verbose=0)
        updates.append(flat_weights(classifier) - before)
    assert np.linalg.norm(updates[1] - updates[0]) < 0.2 * np.linalg.norm(updates[0])
