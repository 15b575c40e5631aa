"""The backend's primitives, and what importing the package does to the rest of a program."""

import gc
import weakref

import numpy as np
import tensorflow as tf

from gbn_keras import backend
from gbn_keras.fitting.feeding import ShuffledArrays
from tests.commands.tools import ENVIRONMENT, finish, start
from tests.helpers import batch

IMPORTING = """
import logging, sys, warnings

import keras, tensorflow as tf
from PIL import Image
from tensorflow.python.framework import ops
from tensorflow.python.ops import gen_nn_ops


def settings():
    return {
        **{name: id(each) for name, each in vars(gen_nn_ops).items()},
        **{f"tf.{name}": id(each) for name, each in vars(tf.nn).items()},
        "gradients": sorted(ops._gradient_registry.list()),
        "log filters": [*tf.get_logger().filters, *logging.getLogger().filters],
        "Pillow": Image.MAX_IMAGE_PIXELS,
        "Pillow's warnings": [each for each in warnings.filters if "PIL" in each[2].__module__],
        "policy": keras.config.dtype_policy().name,
    }


# As if these private modules had moved.
sys.modules["tensorflow.compiler.tf2xla.python.xla"] = None
sys.modules["tensorflow.python.framework.convert_to_constants"] = None
before = settings()
import gbn_keras
from gbn_keras import backend

assert backend.fused(lambda x: 2 * x)(tf.ones(1)) == 2
print("changed:", [name for name, now in settings().items() if now != before.get(name)])
assert backend.fused(lambda x: backend.stored(2 * x))(tf.ones(1)) == 2
"""


def test_without_the_fault_of_onednn_importing_changes_nothing_and_needs_no_private_module():
    process = start("-c", IMPORTING, env=ENVIRONMENT | {"TF_ENABLE_ONEDNN_OPTS": "0"})
    assert "changed: []" in finish(process)


def test_arrays_are_fed_whole_and_without_the_autotuner():
    arrays = batch(7)
    dataset = backend.feed(ShuffledArrays(arrays, 3, seed=None))
    assert dataset.options().autotune.enabled is False and len(dataset) == 3
    np.testing.assert_equal(list(map(np.concatenate, zip(*dataset, strict=True))), list(arrays))


def test_only_our_own_meant_retracing_goes_without_a_warning(caplog):
    def ours(x):
        return 2 * x

    def theirs(x):
        return 2 * x

    for function in (backend.fused(ours), tf.function(theirs)):
        for size in range(1, 8):
            function(tf.ones(size))
    assert "theirs" in caplog.text
    assert "<locals>.ours" not in caplog.text


def test_a_fused_function_is_freed_with_its_last_user():
    def doubled(x):
        return 2 * x

    backend.fused(doubled)(tf.ones(2))
    reference = weakref.ref(doubled)
    del doubled
    gc.collect()
    assert reference() is None
