"""Tells the gated layers inside any model which branches to use, and collects their gates."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Integral

from keras import ops

from gbn_core.errors import InputError
from gbn_keras.backend import Tensor


@dataclass
class Routing:
    """How one forward pass is routed, and the gate logits that it produced."""

    domains: Tensor | None = None
    mixture: Tensor | None = None
    temperature: float | Tensor | None = None
    record_gates: bool = False
    # In training: from each example's own branch and its gate's probabilities to the weights
    # that the output is mixed with. The batch moments still follow `domains`.
    remix: Callable[[Tensor, Tensor], Tensor] | None = None
    # In an export: is given each layer's branch weights and gate logits, and returns the weights.
    mark: Callable[[Tensor, Tensor], Tensor] | None = None
    gate_logits: list[Tensor] = field(default_factory=list)
    # Probabilities and their logits, so that a gate shared by many layers counts once.
    shared: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def is_forced(self) -> bool:
        return self.domains is not None or self.mixture is not None

    @property
    def needs_gates(self) -> bool:
        return self.record_gates or not self.is_forced

    def branch_weights(self, logits: Tensor, count: int, layer: str) -> Tensor | None:
        """`(batch, count)`, or `(1, count)` for all alike. None leaves the choice to the gate."""
        if self.mixture is not None:
            return ops.reshape(ops.convert_to_tensor(self.mixture, "float32"), (-1, count))
        if self.domains is not None:
            if isinstance(self.domains, Integral) and self.domains not in range(count):
                raise InputError(f"{layer} has domains 0 to {count - 1}; got {self.domains}.")
            # An attack aims at every branch of the model, and this layer may have fewer.
            domains = ops.minimum(ops.cast(self.domains, "int32"), count - 1)
            return one_hot(ops.reshape(domains, (-1,)), count)
        if (temperature := self.temperature) is not None:
            return softmax(logits / (temperature(logits) if callable(temperature) else temperature))
        return None

    def rerouted(self, weights: Tensor, logits: Tensor) -> Tensor:
        """What takes the place of the branch weights that a layer of an export has computed."""
        found = self.branch_weights(logits, weights.shape[-1], "The model")
        return weights if found is None else found + ops.zeros_like(weights)


def one_hot(domains: Tensor, count: int) -> Tensor:
    return ops.cast(ops.equal(domains[:, None], ops.arange(count)), "float32")


def softmax(logits: Tensor) -> Tensor:
    # Keras warns about a softmax over one value.
    return ops.softmax(logits) if logits.shape[-1] > 1 else ops.ones_like(logits)


_current: contextvars.ContextVar[Routing | None] = contextvars.ContextVar("routing", default=None)


def current_routing() -> Routing:
    return _current.get() or Routing()


@contextlib.contextmanager
def routing(
    domains: Tensor | None = None,
    *,
    mixture: Tensor | None = None,
    temperature: float | Tensor | None = None,
    record_gates: bool = False,
) -> Iterator[Routing]:
    """Routes the forward passes made inside the `with` block, on this thread.

    A trace keeps the routing that it was made under. Open the block inside a compiled function,
    and call the model directly: `predict` would keep the routing for good.

    Args:
        domains: One branch for the batch, or one for each example. With `training=True` each
            branch takes its batch statistics from its own examples.
        mixture: Fixed branch weights in place of the gates, `(domains,)` or `(batch, domains)`.
        temperature: Divides the gates' logits, and makes hard gates soft. It may be a function of
            each gate's logits.
        record_gates: Runs the gates even when `domains` or `mixture` overrides them.

    Yields:
        An object whose `gate_logits` lists the float32 logits of each gate that ran, in order.
    """
    if sum(order is not None for order in (domains, mixture, temperature)) > 1:
        raise InputError("Give `routing` at most one of `domains`, `mixture` and `temperature`.")
    route = Routing(domains, mixture, temperature, record_gates)
    token = _current.set(route)
    try:
        yield route
    finally:
        _current.reset(token)
