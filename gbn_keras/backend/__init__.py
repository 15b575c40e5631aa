"""All that `keras.ops` cannot say: compilation, gradients, seeds and replicas."""

import os
from typing import TYPE_CHECKING, Any, TypeAlias

import keras

Tensor: TypeAlias = Any
# A name scope: what rounds or stops within it has its best gradient already.
ESTIMATED = "estimated_gradient"

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from gbn_keras.backend import on_tensorflow as _chosen
elif keras.backend.backend() == "jax":
    from gbn_keras.backend import on_jax as _chosen
else:
    raise ImportError(
        f"gbn-keras runs on TensorFlow or JAX, and Keras is set to {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow."
    )

Trainer = _chosen.Trainer
add_bias = _chosen.add_bias
apply_gradients = _chosen.apply_gradients
batch_normalization = _chosen.batch_normalization
call_host = _chosen.call_host
compile_function = _chosen.compile_function
eagerly = _chosen.eagerly
feed = _chosen.feed
fold_seed = _chosen.fold_seed
fused = _chosen.fused
input_gradient = _chosen.input_gradient
is_tracing = _chosen.is_tracing
normal = _chosen.normal
replica_count = _chosen.replica_count
replica_index = _chosen.replica_index
reporting_requirements = _chosen.reporting_requirements
require = _chosen.require
stored = _chosen.stored
sum_over_replicas = _chosen.sum_over_replicas
true_float32 = _chosen.true_float32
uniform = _chosen.uniform
uses_cpu_kernels = _chosen.uses_cpu_kernels
weight_gradients = _chosen.weight_gradients
while_loop = _chosen.while_loop
xla_compiles = _chosen.xla_compiles


def has_spare_cores() -> bool:
    """Whether kernels run on a CPU one at a time, while the process may use several cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return uses_cpu_kernels() and (_chosen.intra_op_threads() or cores or 1) > 1
