"""Goes around oneDNN's issue 6035, on the machines that have it.

On an x86 CPU without AVX-512, the kernel gradient of a strided 1x1 convolution on fewer than 8
channels writes past its workspace: it comes out wrong, or the process dies. Such a convolution
reads only every n-th pixel, so it equals an unstrided one on those pixels, which oneDNN gets right.

TensorFlow leaves oneDNN off on many such CPUs, and importing this package turns it on. So the
repair covers every model in the process, and not only our own work.
"""

import functools
import os
import platform
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from gbn_keras.backend.private import wrap_kernel_gradients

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


def is_affected() -> bool:
    """Whether oneDNN may run its kernels for AVX2 or older. No supported version is free of it."""
    is_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    if is_off or platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    if limit.upper().startswith(("SSE", "AVX")) and not limit.upper().startswith("AVX512"):
        return True
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    found = [*extensions.get("baseline", ()), *extensions.get("found", ())]
    return {"AVX512_SKX", "X86_V4"}.isdisjoint(found)


def repair_kernel_gradients() -> None:
    if not is_affected():
        return
    try:
        wrap_kernel_gradients(_unstrided)
    except (ImportError, AttributeError):
        warnings.warn(
            "On this CPU, oneDNN can give strided 1x1 convolutions a wrong gradient, and gbn-keras "
            f"cannot repair that in TensorFlow {tf.__version__}. Set TF_ENABLE_ONEDNN_OPTS=0.",
            stacklevel=2,
        )
