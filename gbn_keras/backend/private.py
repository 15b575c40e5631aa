"""Every private name of TensorFlow and Keras that the package relies on.

Each is imported where it is used, so one that has moved costs its own feature and no other.
pyproject.toml bounds both libraries above for the sake of this file.
"""

import contextlib
import contextvars
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import keras

Function = Callable[..., Any]
Operation = TypeVar("Operation", bound=keras.Operation)

_overrides: contextvars.ContextVar[dict[str, str]] = contextvars.ContextVar("overrides")


def optimization_barrier(values: Any) -> Any:
    """Keeps XLA from moving work across it. It only saves time, so it may be missing."""
    try:
        from tensorflow.compiler.tf2xla.python.xla import optimization_barrier as barrier
    except ImportError:
        return values
    return barrier(values)[0]


def wrap_kernel_gradients(wrapper: Callable[[Function], Function]) -> None:
    """Wraps the operations that give a convolution's kernel its gradient, for the whole process.

    A registered gradient cannot be replaced, but it looks these two up by name.
    """
    from tensorflow.python.ops import gen_nn_ops

    for name in ("conv2d_backprop_filter", "conv3d_backprop_filter_v2"):
        setattr(gen_nn_ops, name, wrapper(getattr(gen_nn_ops, name)))


def call_flat(function: Any, tensors: list[Any]) -> Any:
    """`function(*tensors)` for a concrete function, without a millisecond of checking them."""
    if not hasattr(function, "_call_flat"):
        return function(*tensors)
    return function._call_flat(tensors, function.captured_inputs)


def fused_batch_norm(features: Any, gamma: Any, beta: Any, epsilon: float) -> tuple[Any, Any, Any]:
    import tensorflow as tf

    return tf.compat.v1.nn.fused_batch_norm(features, gamma, beta, epsilon=epsilon)


@functools.cache
def _registered(gradient: Function) -> str:
    """TensorFlow's registry is global, so a name is taken only on first use."""
    import tensorflow as tf

    name = f"Gbn{gradient.__name__.title().replace('_', '')}"
    tf.RegisterGradient(name)(gradient)
    return name


@contextlib.contextmanager
def overriding_gradients(gradients: Mapping[str, Function]) -> Iterator[None]:
    """Gives the operations of these types that are traced within it another gradient."""
    import tensorflow as tf

    token = _overrides.set({kind: _registered(each) for kind, each in gradients.items()})
    try:
        with tf.compat.v1.get_default_graph().gradient_override_map(_overrides.get()):
            yield
    finally:
        _overrides.reset(token)


def inlined(function: Any, inputs: Any) -> Any:
    """Calls a frozen function of one tensor by copying its operations into the current graph."""
    import tensorflow as tf

    graph = function.graph.as_graph_def()
    for node in graph.node:
        if override := _overrides.get({}).get(node.op):
            node.attr["_gradient_op_type"].s = override.encode()
    ends = {function.inputs[0].name: inputs}, [function.outputs[0].name]
    return tf.graph_util.import_graph_def(graph, *ends)[0]


def replace_input(operation: Any, index: int, tensor: Any) -> None:
    """Rewires an operation of a graph that is still being traced."""
    operation._update_input(index, tensor)


def frozen(function: Any) -> Any:
    """A concrete function, with constants in place of its variables."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(function, lower_control_flow=False)


def pruned(function: Any, output: Any) -> Any:
    """The part of a frozen function that computes `output` from its first input."""
    return function.prune(function.inputs[0], output)


def from_floats(function: Any) -> Any:
    """A frozen function of uint8, from its cast to floats on; None if it does more first."""
    images = function.inputs[0]
    while [each.type for each in images.consumers()] in (["Identity"], ["Cast"]):
        images = images.consumers()[0].outputs[0]
        if images.dtype.is_floating:
            return function.prune(images, list(function.outputs))
    return None


def is_stateful(operation: str) -> bool | None:
    """Whether TensorFlow says that such an operation has effects; None if it knows none such."""
    from tensorflow.python.framework import op_def_registry

    return getattr(op_def_registry.get(operation), "is_stateful", None)


def keras_logits(outputs: Any) -> Any:
    """What a softmax or sigmoid was given. Keras leaves it on the outputs for its own losses."""
    return getattr(outputs, "_keras_logits", None)


def shallow_copy(original: Operation) -> Operation:
    """A built layer with the same variables and sublayers, which belongs to no model yet.

    Keras's own `copy` and `from_config` both make new variables.
    """
    duplicate = object.__new__(type(original))
    state = vars(duplicate)
    # TensorFlow makes its own records anew when it misses them. `build` is bound to the original.
    state.update(
        (name, value)
        for name, value in vars(original).items()
        if not name.startswith("_self_") and name != "build"
    )
    state.update(_inbound_nodes=[], _outbound_nodes=[])
    if isinstance(original, keras.Layer):
        state.update(_losses=[], _loss_ids=set(), _dtype_policy=original._own_dtype_policy)
    if isinstance(original, keras.Model):
        state.update(train_function=None, test_function=None, predict_function=None, history=None)
    return duplicate


def replace_attributes(duplicate: keras.Operation, replace: Callable[[Any], Any]) -> None:
    """Goes past Keras's tracking, which refuses new parts on a built layer."""
    vars(duplicate).update({name: replace(value) for name, value in vars(duplicate).items()})


def specialize(duplicate: keras.Layer, subclass: type[keras.Layer]) -> None:
    """Gives a copy the methods of a subclass. Code that reads its attributes still finds them."""
    object.__setattr__(duplicate, "__class__", subclass)


def with_operation(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value`, unless it is a node of a Functional model: then a copy with another operation."""
    from keras.src.ops.node import Node

    if not isinstance(value, Node):
        return value
    node = copy.copy(value)
    node.operation = replace(value.operation)
    return node


def momentum_of(adam: keras.optimizers.Adam, variable: keras.Variable) -> keras.Variable:
    """Where Adam keeps the moving mean of that variable's gradients."""
    return adam._momentums[adam._get_variable_index(variable)]
