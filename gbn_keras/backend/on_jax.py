"""The backend functions on JAX. `on_tensorflow` documents them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

Function = Callable[..., Any]


def _values(variables: Sequence[keras.Variable]) -> list[jax.Array]:
    """As the innermost stateless scope has them."""
    return [variable.value for variable in variables]


def compile_function(function: Function, variables: Sequence[keras.Variable] = ()) -> Function:
    variables = list(variables)

    @jax.jit
    def pure(values: list[jax.Array], arguments: tuple[Any, ...]) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*arguments)

    return lambda *arguments: pure(_values(variables), arguments)


def fused(function: Function) -> Function:
    # Every caller is compiled whole.
    return function


def xla_compiles(function: Function, inputs: Any) -> bool:
    return True


def stored(values: Any) -> Any:
    return values


def while_loop(condition: Function, body: Function, state: Any) -> Any:
    return jax.lax.while_loop(condition, body, jax.tree.map(jnp.asarray, state))


def input_gradient(function: Function, inputs: Any) -> tuple[Any, Any]:
    def summed(inputs: Any) -> tuple[jax.Array, Any]:
        losses, extra = function(inputs)
        return jnp.sum(losses), extra

    return jax.grad(summed, has_aux=True)(inputs)


def weight_gradients(
    function: Function, weights: Sequence[keras.Variable], others: Sequence[keras.Variable]
) -> tuple[Any, Any]:
    fixed = list(zip(others, _values(others), strict=True))

    def pure(values: list[jax.Array]) -> tuple[jax.Array, Any]:
        state = [*zip(weights, values, strict=True), *fixed]
        with keras.StatelessScope(state, collect_losses=True):
            loss, extra = function()
            return loss, (extra, _values(others))

    gradients, (extra, updated) = jax.grad(pure, has_aux=True)(_values(weights))
    for variable, value in zip(others, updated, strict=True):
        variable.assign(value)
    return gradients, extra


def apply_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[jax.Array], weights: Sequence[keras.Variable]
) -> None:
    updated = optimizer.stateless_apply(_values(optimizer.variables), gradients, _values(weights))
    for variables, values in zip((weights, optimizer.variables), updated, strict=True):
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def fold_seed(seed: Any, number: Any) -> jax.Array:
    key = jax.random.PRNGKey(seed) if jnp.ndim(seed) == 0 else seed
    return jax.random.fold_in(key, jnp.asarray(number, "int32").astype("uint32"))


def uniform(shape: Any, seed: jax.Array) -> jax.Array:
    return jax.random.uniform(seed, shape)


def normal(shape: Any, seed: jax.Array) -> jax.Array:
    return jax.random.normal(seed, shape)


def call_host(
    function: Function, inputs: jax.Array, width: int, gradient: Function | None = None
) -> jax.Array:
    def on_host(work: Function, shape: tuple[int, ...], *arrays: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.pure_callback(lambda *given: work(*map(np.asarray, given)), result, *arrays)

    def backward(inputs: jax.Array, upstream: jax.Array) -> tuple[jax.Array]:
        if gradient is None:
            return (jnp.zeros_like(inputs),)
        return (on_host(gradient, inputs.shape, inputs, upstream),)

    call = jax.custom_vjp(lambda inputs: on_host(function, (len(inputs), width), inputs))
    call.defvjp(lambda inputs: (call(inputs), inputs), backward)
    return call(inputs)


def true_float32() -> Any:
    return jax.default_matmul_precision("float32")


def require(condition: jax.Array, message: str) -> None:
    # As under XLA on TensorFlow, a compiled step cannot stop.
    return


def reporting_requirements() -> Any:
    return contextlib.nullcontext()


def uses_cpu_kernels() -> bool:
    # XLA compiles every program whole, on any device.
    return False


def intra_op_threads() -> int | None:
    return None


def add_bias(features: jax.Array, bias: jax.Array) -> jax.Array:
    return features + bias


def batch_normalization(
    features: jax.Array, gamma: Any, beta: Any, epsilon: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    mean, variance = keras.ops.moments(features, (0, 1, 2))
    outputs = keras.ops.batch_normalization(features, mean, variance, -1, beta, gamma, epsilon)
    return outputs, mean, variance


def feed(batches: keras.utils.PyDataset) -> Any:
    return batches


def is_tracing(values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in jax.tree.leaves(values))


def eagerly() -> Any:
    return jax.ensure_compile_time_eval()


def replica_count() -> int:
    return 1


def replica_index() -> int:
    return 0


def sum_over_replicas(values: Any) -> Any:
    return values


class Trainer(keras.Model):
    def variable_scope(self) -> Any:
        return contextlib.nullcontext()

    def train_step(self, state: Any, data: Any) -> Any:
        groups = (
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        )
        return _statelessly(functools.partial(self.learn, data), groups, state)

    def test_step(self, state: Any, data: Any) -> Any:
        groups = (self.trainable_variables, self.non_trainable_variables, self.metrics_variables)
        return _statelessly(functools.partial(self.validate, data), groups, state)


def _statelessly(work: Function, groups: tuple[list[keras.Variable], ...], state: Any) -> Any:
    mapping = [
        pair for group in zip(groups, state, strict=True) for pair in zip(*group, strict=True)
    ]
    with keras.StatelessScope(mapping):
        return work(), tuple(map(_values, groups))
