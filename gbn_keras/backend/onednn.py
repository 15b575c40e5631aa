"""Goes around oneDNN's issue 6035, for every model in a process that imports this package.

On a CPU without AVX-512, the kernel gradient of a strided 1x1 convolution on fewer than 8 channels
writes past its workspace: it comes out wrong, or the process dies. Such a convolution reads only
every n-th pixel, so it equals an unstrided one on those pixels, which oneDNN gets right.

Importing this package turns oneDNN on, so the repair cannot be limited to our own layers.
TensorFlow has no public way to replace a registered gradient; its gradient functions look these
two operations up by name.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops

# The widest block of channels that any of its kernels works in.
_BLOCK = 16


def _static(sizes: tf.Tensor) -> Any:
    if tf.is_symbolic_tensor(sizes) and sizes.op.type in ("Shape", "ShapeN"):
        shape = sizes.op.inputs[sizes.value_index].shape
        return shape.as_list() if shape.is_fully_defined() else None
    return tf.get_static_value(sizes)


def _unstrided(operation: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    @functools.wraps(operation)
    def repaired(*arguments: Any, **options: Any) -> tf.Tensor:
        strides = options.get("strides", ())
        if (
            len(arguments) != 3
            or max(strides, default=1) == 1
            or any(options.get("explicit_paddings") or ())
        ):
            return operation(*arguments, **options)
        features, sizes, gradient = arguments
        kernel = _static(sizes)
        if kernel is None or max(kernel[:-2]) > 1 or kernel[-2] >= _BLOCK:
            return operation(*arguments, **options)
        read = features[tuple(slice(None, None, stride) for stride in strides)]
        return operation(read, sizes, gradient, **{**options, "strides": [1] * len(strides)})

    return repaired


def repair_kernel_gradients() -> None:
    for name in ("conv2d_backprop_filter", "conv3d_backprop_filter_v2"):
        setattr(gen_nn_ops, name, _unstrided(getattr(gen_nn_ops, name)))
