"""The backend functions on TensorFlow."""

import contextlib
import functools
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from gbn_core.errors import InputError
from gbn_keras.backend.onednn import repair_kernel_gradients
from gbn_keras.backend.private import call_flat, fused_batch_norm, optimization_barrier

repair_kernel_gradients()

Function = Callable[..., Any]


_REQUIRED = "<required>"

# TensorFlow extends a nested function's graph when it first differentiates it, without a lock.
_tracing = threading.RLock()


def compile_function(function: Function, variables: Sequence[keras.Variable] = ()) -> Function:
    """Traces `function` once for all batch sizes. It reads `variables` at every call."""
    graphs: dict[tuple[Any, ...], Function] = {}

    def trace(arguments: tuple[Any, ...], tensors: list[tf.Tensor]) -> Function:
        structure = tf.nest.map_structure(lambda _: None, arguments)

        def flat(*leaves: tf.Tensor) -> Any:
            return function(*tf.nest.pack_sequence_as(structure, leaves))

        specs = map(_with_any_batch_size, tensors)
        with _tracing:
            return tf.function(flat, autograph=False).get_concrete_function(*specs)

    def call(*arguments: Any) -> Any:
        tensors = [tf.convert_to_tensor(each) for each in tf.nest.flatten(arguments)]
        kinds = [(each.dtype, each.shape.rank and tuple(each.shape)[1:]) for each in tensors]
        # A trace for each device reads that device's copy of mirrored variables.
        key = (tf.constant(0.0).device, *kinds)
        if key not in graphs:
            graphs[key] = trace(arguments, tensors)
        return call_flat(graphs[key], tensors)

    return call


def _with_any_batch_size(tensor: tf.Tensor) -> tf.TensorSpec:
    shape = [None, *tensor.shape[1:]] if tensor.shape.rank else []
    return tf.TensorSpec(shape, tensor.dtype)


def fused(function: Function) -> Function:
    """Compiles elementwise work with XLA. Keep convolutions out: on a CPU it slows them.

    Arguments that are classes or bools are fixed in the trace; the rest must be tensors. Here,
    though not on JAX, integers are fixed too.
    """
    compiled = tf.function(function, jit_compile=True, autograph=False)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        # A trace for each norm and shape is meant, so a warning of retracing would mislead.
        def is_about_others(record: logging.LogRecord) -> bool:
            return repr(function) not in str(record.msg)

        tf.get_logger().addFilter(is_about_others)
        try:
            return compiled(*arguments)
        finally:
            tf.get_logger().removeFilter(is_about_others)

    return call


def xla_compiles(function: Function, inputs: Any) -> bool:
    """Whether XLA has every operation of `function(inputs)`. Nothing is optimized or run."""
    compiled = tf.function(function, jit_compile=True, autograph=False)
    with _tracing:
        lowered = compiled.experimental_get_compiler_ir(tf.convert_to_tensor(inputs))
        try:
            lowered(stage="hlo")
        except (ValueError, tf.errors.OpError):
            return False
    return True


def stored(values: tf.Tensor) -> tf.Tensor:
    """Inside `fused` only: computed once, where XLA would compute it again for each reader."""

    def barrier(values: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(optimization_barrier(values), values.shape)

    return tf.custom_gradient(lambda at: (barrier(at), lambda upstream: upstream))(values)


def while_loop(condition: Function, body: Function, state: Any) -> Any:
    """Repeats `state = body(state)` in the graph while `condition(state)` holds."""

    def same_shapes(before: Any) -> tuple[Any]:
        def keep_shape(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            new.set_shape(old.shape)
            return new

        return (tf.nest.map_structure(keep_shape, before, body(before)),)

    state = tf.nest.map_structure(tf.convert_to_tensor, state)
    return tf.while_loop(condition, same_shapes, (state,))[0]


def input_gradient(function: Function, inputs: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """For `function(inputs) -> (losses, extra)`: the gradient of the losses' sum, and `extra`."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        losses, extra = function(inputs)
    return tape.gradient(losses, inputs, unconnected_gradients="zero"), extra


def weight_gradients(
    function: Function, weights: Sequence[keras.Variable], others: Sequence[keras.Variable]
) -> tuple[Any, Any]:
    """For `function() -> (loss, extra)`: the loss's gradient in each weight, and `extra`.

    `others` are the remaining variables that `function` reads or updates.
    """
    with tf.GradientTape() as tape:
        loss, extra = function()
    values = [weight.value for weight in weights]
    gradients = tape.gradient(loss, values)
    return [
        tf.zeros_like(value) if gradient is None else gradient
        for gradient, value in zip(gradients, values, strict=True)
    ], extra


def apply_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[tf.Tensor], weights: Sequence[keras.Variable]
) -> None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) and replica_count() > 1:
        # It looks for an overflow on the first replica alone, so that one must show them all.
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in gradients])
        overflows = sum_over_replicas(1 - tf.cast(is_finite, "float32"))
        gradients = [tf.where(overflows > 0, math.nan, gradients[0]), *gradients[1:]]
    optimizer.apply(gradients, weights)


def fold_seed(seed: Any, number: Any) -> tf.Tensor:
    """A seed for `uniform` and `normal`, independent for every pair of `seed` and `number`.

    `seed` is an integer scalar or an earlier result.
    """
    seed = tf.cast(seed, "int32")
    if seed.shape.rank == 0:
        seed = tf.stack([seed, 0])
    mixed = tf.random.stateless_uniform([], seed, minval=None, maxval=None, dtype=tf.int32)
    return tf.stack([mixed, tf.cast(number, "int32")])


def uniform(shape: Any, seed: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, seed)


def normal(shape: Any, seed: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_normal(shape, seed)


def call_host(
    function: Function, inputs: tf.Tensor, width: int, gradient: Function | None = None
) -> tf.Tensor:
    """Calls a NumPy function from the graph. It returns `width` float32 numbers an example.

    Args:
        gradient: From the inputs and the gradient in the outputs to that in the inputs.
    """

    @tf.custom_gradient
    def call(inputs: tf.Tensor) -> tuple[tf.Tensor, Function]:
        # Outside a graph, TensorFlow also asks about any variables that `function` has read.
        def backward(upstream: tf.Tensor, variables: Sequence[tf.Variable] = ()) -> Any:
            if gradient is None:
                found = tf.zeros_like(inputs)
            else:
                found = tf.numpy_function(gradient, [inputs, upstream], tf.float32)
            found = tf.ensure_shape(found, inputs.shape)
            return (found, [None] * len(variables)) if variables else found

        outputs = tf.numpy_function(function, [inputs], tf.float32)
        return tf.ensure_shape(outputs, [inputs.shape[0], width]), backward

    return call(tf.convert_to_tensor(inputs))


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Recent GPUs otherwise multiply in TensorFloat-32, which keeps 10 bits of 23."""
    was_on = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_on)


def require(condition: tf.Tensor, message: str) -> None:
    """Stops a compiled step, unless XLA compiled it. `reporting_requirements` gives the message."""
    tf.debugging.Assert(condition, [f"{_REQUIRED}{message}{_REQUIRED}"])


@contextlib.contextmanager
def reporting_requirements() -> Iterator[None]:
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if _REQUIRED not in error.message:
            raise
        raise InputError(error.message.split(_REQUIRED)[-2]) from None


def uses_cpu_kernels() -> bool:
    """Whether a graph runs on a CPU, one kernel at a time."""
    return not tf.config.get_visible_devices("GPU")


def intra_op_threads() -> int | None:
    """The most threads that one operation may use, if the user has set a limit."""
    limit = tf.config.threading.get_intra_op_parallelism_threads()
    return limit or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0) or None


def add_bias(features: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """In the form that is merged into the convolution before it."""
    return tf.nn.bias_add(features, bias)


def batch_normalization(
    features: tf.Tensor, gamma: Any, beta: Any, epsilon: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Normalizes images by their batch's moments in one kernel, and returns those moments too."""
    outputs, mean, variance = fused_batch_norm(features, gamma, beta, epsilon)
    # The kernel returns the unbiased variance, and Keras keeps the biased one.
    count = tf.cast(tf.reduce_prod(tf.shape(features)[:3]), "float32")
    return outputs, mean, variance * (count - 1) / count


def feed(batches: keras.utils.PyDataset) -> Any:
    """The batches as `fit` should get them.

    Keras would prefetch them under autotuning, and each epoch would end by waiting up to a minute
    for the tuner's thread to wake.
    """

    def epoch() -> Iterator[Any]:
        batches.on_epoch_begin()
        return (batches[index] for index in range(len(batches)))

    signature = tuple(tf.TensorSpec((None, *each.shape[1:]), each.dtype) for each in batches[0])
    options = tf.data.Options()
    options.autotune.enabled = False
    dataset = tf.data.Dataset.from_generator(epoch, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(batches))).with_options(
        options
    )


def is_tracing(values: Any) -> bool:
    return not tf.executing_eagerly()


def eagerly() -> Any:
    """A context that leaves the current trace."""
    return tf.init_scope()


def replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def replica_index() -> Any:
    context = tf.distribute.get_replica_context()
    return context.replica_id_in_sync_group if context else 0


def sum_over_replicas(values: Any) -> Any:
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        return values
    # The copy is on this replica's device, as a tensor from outside the step is not.
    return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(values))


class Trainer(keras.Model):
    """Gives `fit` and `evaluate` the steps that a subclass writes as `learn` and `validate`."""

    jit_compile: bool

    def variable_scope(self) -> Any:
        """The context in which the model's later variables must be made."""
        return self.distribute_strategy.scope()

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        return self.learn(data)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        return self.validate(data)
