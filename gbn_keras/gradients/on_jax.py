"""Softened activations for a model that JAX traces, with the slopes of `on_tensorflow`.

The trace is run again equation by equation. Loops and custom derivatives keep their own gradient.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from gbn_keras import backend

_SCOPE = "softened_activations"


def softening() -> contextlib.AbstractContextManager[Any]:
    """The model, and not its loss, must be traced within this for `softened`."""
    return jax.named_scope(_SCOPE)


def softened(function: Callable[..., Any], images: jax.Array, softness: Any) -> tuple[Any, Any]:
    """As `input_gradient`, but a unit that is off or saturated passes some gradient too."""
    trace, shapes = jax.make_jaxpr(function, return_shape=True)(images)
    nested = jax.tree.structure(shapes).unflatten
    return backend.input_gradient(lambda at: nested(_replayed(trace, [at], softness)), images)


def _replayed(
    trace: ClosedJaxpr, inputs: Sequence[Any], softness: Any, is_model: bool = False
) -> list[Any]:
    graph = trace.jaxpr
    known = dict(zip([*graph.constvars, *graph.invars], [*trace.consts, *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, Literal) else known[each] for each in atoms]

    for equation in graph.eqns:
        if is_model or _SCOPE in str(equation.source_info.name_stack):
            results = _softly(equation, read(equation.invars), softness)
        else:
            results = _exactly(equation, read(equation.invars))
        known.update(zip(equation.outvars, results, strict=True))
    return read(graph.outvars)


def _exactly(equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _softly(equation: JaxprEqn, inputs: Sequence[Any], softness: Any) -> list[Any]:
    name = equation.primitive.name
    if name == "jit":
        return _replayed(equation.params["jaxpr"], inputs, softness, is_model=True)
    if name == "custom_jvp_call":
        name = equation.params["call_jaxpr"].jaxpr.debug_info.func_name
    results, fixed = _exactly(equation, inputs), lax.stop_gradient(inputs)
    if not results or not jnp.issubdtype(jnp.result_type(results[0]), jnp.floating):
        return results
    if name == "reduce_window_max":
        return [_soft_max_pool(equation.params, inputs[0], results[0], softness)]
    if (slopes := _slopes(name, fixed, softness)) is None:
        return results
    # Each change is zero, but for its gradient. A bound may be infinite.
    changes = (
        slope * jnp.where(jnp.isfinite(at), each - at, 0)
        for slope, each, at in zip(slopes, inputs, fixed, strict=True)
    )
    return [lax.stop_gradient(results[0]) + sum(changes)]


def _slopes(name: str, inputs: Sequence[Any], softness: Any) -> list[jax.Array] | None:
    """In each input, of an operation that is softened."""
    match name, inputs:
        case "relu", [values]:
            return [_above(values, _width(values, softness))]
        case "relu6", [values]:
            width = _width(values, softness)
            return [_above(values, width) - _above(values - 6, width)]
        # A bound on features is a kink. One on a few numbers guards a logarithm or a division.
        case "max" | "min", [first, second] if max(jnp.ndim(first), jnp.ndim(second)) > 2:
            lead = first - second if name == "max" else second - first
            share = jnp.where(jnp.isfinite(lead), _above(lead, _width(lead, softness)), lead > 0)
            return [share, 1 - share]
        case "logistic" | "tanh", [values]:
            height = 1.0 if name == "logistic" else 2.0
            stretch = jnp.maximum(_width(values, softness), 1 / height)
            share = jax.nn.sigmoid(values / stretch)
            return [height * share * (1 - share) / stretch]
    return None


def _width(values: jax.Array, softness: Any) -> jax.Array:
    usual = jnp.mean(jnp.abs(values), tuple(range(1, jnp.ndim(values))), keepdims=True)
    return jnp.asarray(softness, usual.dtype) * usual + 1e-20


def _above(values: jax.Array, width: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jax.nn.soft_sign(values / width)


def _soft_max_pool(
    options: dict[str, Any], values: jax.Array, largest: jax.Array, softness: Any
) -> jax.Array:
    def summed(each: jax.Array) -> jax.Array:
        window = (options[key] for key in ("window_dimensions", "window_strides", "padding"))
        return lax.reduce_window(each, 0.0, lax.add, *window)

    share = jnp.minimum(softness, 1.0).astype(values.dtype)
    blend = (1 - share) * largest + share * summed(values) / summed(jnp.ones_like(values))
    return lax.stop_gradient(largest) + (blend - lax.stop_gradient(blend))
