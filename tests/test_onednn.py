"""Kernel gradients of strided 1x1 convolutions, on the kernels that oneDNN gets wrong."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.commands.tools import ENVIRONMENT, finish, start


def test_every_strided_1x1_convolution_gets_the_right_gradient():
    # In a process of its own: the instruction set is chosen once, and the fault can kill.
    process = start("-m", __name__, env=ENVIRONMENT | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert "12 gradients are right" in finish(process)


@pytest.mark.parametrize(
    ("machine", "extension", "settings", "is_repaired"),
    [
        ("x86_64", "X86_V3", {}, True),
        ("AMD64", "AVX2", {}, True),
        ("x86_64", "X86_V4", {"ONEDNN_MAX_CPU_ISA": "avx2"}, True),
        ("x86_64", "X86_V4", {}, False),
        ("x86_64", "AVX512_SKX", {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}, False),
        ("x86_64", "X86_V3", {"TF_ENABLE_ONEDNN_OPTS": "0"}, False),
        ("aarch64", "ASIMD", {}, False),
    ],
)
def test_only_machines_with_the_fault_are_repaired(
    monkeypatch, machine, extension, settings, is_repaired
):
    from gbn_keras.backend import onednn

    monkeypatch.setattr(onednn, "os", SimpleNamespace(environ=settings))
    monkeypatch.setattr(onednn.platform, "machine", lambda: machine)
    monkeypatch.setattr(np, "show_config", lambda _: {"SIMD Extensions": {"found": [extension]}})
    assert onednn.is_affected() == is_repaired


def check():
    import keras
    import tensorflow as tf
    from keras import layers, ops

    import gbn_keras  # noqa: F401

    class Subclass(layers.Conv2D):
        pass

    class Own(keras.Layer):
        def build(self, shape):
            self.kernel = self.add_weight((1, 1, shape[-1], 16))

        def call(self, x):
            return ops.conv(x, self.kernel, 2)

    random, count = np.random.default_rng(0), 0
    for layer, shape, strides in [
        (Subclass(16, 1, 2), (28, 28, 1), (2, 2)),
        (layers.Conv2D(32, 1, (3, 2), "same"), (32, 31, 3), (3, 2)),
        (Own(), (32, 32, 4), (2, 2)),
        (layers.Conv1D(16, 1, 2), (64, 3), (2,)),
        (layers.Conv3D(16, 1, 2), (8, 8, 8, 3), (2, 2, 2)),
        (layers.Conv2DTranspose(3, 1, 2), (16, 16, 16), (2, 2)),
    ]:
        x = random.random((32, *shape), "float32")
        slope = random.normal(size=layer(x).shape).astype("float32")
        every = (slice(None), *(slice(None, None, stride) for stride in strides))
        is_transposed = isinstance(layer, layers.Conv2DTranspose)
        left, right = (slope[every], x) if is_transposed else (x[every], slope)
        expected = left.reshape(-1, left.shape[-1]).T @ right.reshape(-1, right.shape[-1])

        def gradient(x, layer=layer, slope=slope):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(x) * slope)
            return tape.gradient(loss, layer.kernel)

        spec = [tf.TensorSpec((None, *shape))]
        for function in (gradient, tf.function(gradient, input_signature=spec)):
            found = np.reshape(function(x), expected.shape)
            np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
            count += 1
    print(count, "gradients are right")


if __name__ == "__main__":
    sys.exit(check())
