"""Marks the gates in a TensorFlow graph that is to be exported, and routes a graph by its marks.

A mark is an operation that passes a layer's branch weights and its gate's logits on unchanged.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from gbn_keras.backend import private
from gbn_keras.layers.routing import current_routing, routing

_NAME = "gbn_keras_gate"


@contextlib.contextmanager
def marking() -> Iterator[None]:
    """The model's own routing, whatever the caller's is."""
    with routing() as route:
        route.mark = lambda weights, logits: tf.identity_n([weights, logits], name=_NAME)[0]
        yield


def marks_in(graph: tf.Graph) -> list[tf.Operation]:
    operations = graph.get_operations()
    return [each for each in operations if each.type == "IdentityN" and _NAME in each.name]


def routed(function: Any, inputs: tf.Tensor, shows_operations: bool) -> tf.Tensor:
    """Calls a frozen function of one tensor under the current routing.

    Args:
        shows_operations: Whether they go into the present graph, where no gradient tape sees them.
    """
    route = current_routing()

    def rewired(inputs: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        earlier = len(marks_in(tf.compat.v1.get_default_graph()))
        outputs, gates = private.inlined(function, inputs), {}
        for mark in marks_in(outputs.graph)[earlier:]:
            weights, logits = mark.inputs
            gates[logits.ref()] = logits
            private.replace_input(mark, 0, route.rerouted(weights, logits))
        return outputs, list(gates.values())

    outputs, gates = (rewired if shows_operations else tf.function(rewired, autograph=False))(
        inputs
    )
    if route.needs_gates:
        route.gate_logits += gates
    return outputs
