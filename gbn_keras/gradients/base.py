"""What every kind of gradient has, and the exact one."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.layers.routing import Routing, current_routing, routing

# From the logits, each gate's logits and the attack's own data to what each example should raise.
Loss: TypeAlias = Callable[[Tensor, list[Tensor], Any], Tensor]


class GraphModel(Protocol):
    """What a gradient needs of a model within a trace, in evaluation or in training."""

    @property
    def obstacle(self) -> str | None: ...
    @property
    def num_domains(self) -> int: ...
    @property
    def image_shape(self) -> tuple[int, ...]: ...
    @property
    def has_own_backward(self) -> bool: ...
    @property
    def surrogate(self) -> "GraphModel | None": ...
    def logits(self, images: Tensor, *, backward: "Gradient | None" = None) -> Tensor: ...


class Classifier(GraphModel, Protocol):
    """What a host loop needs besides. `calling.classifier.Classifier` builds on this package."""

    @property
    def variables(self) -> list[Any]: ...
    def outputs(self, images: np.ndarray) -> np.ndarray: ...
    def predict_logits(self, images: np.ndarray) -> np.ndarray: ...
    def hidden_gradients(self) -> set[str]: ...
    def compiled(self, key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]: ...


class GradientResult(NamedTuple):
    """What a gradient finds at a batch of points.

    Attributes:
        gradient: In the points. It may hold NaN.
        loss: The one that the gradient follows, which may be a softened model's or a surrogate's.
        logits: The real model's, whatever the gradient went through.
        sampled_logits: Those of each pass that `logits` is the mean of, `(batch, passes, classes)`.
    """

    # What a step does not need is left empty.
    gradient: Tensor = ()
    loss: Tensor = ()
    logits: Tensor = ()
    sampled_logits: Tensor = ()

    @classmethod
    def of_one_pass(cls, gradient: Tensor, loss: Tensor, logits: Tensor) -> Self:
        return cls(gradient, loss, logits, logits[:, None])


@dataclass(frozen=True)
class Gradient(ABC):
    """A way to get a direction from a model. Its fields are data to a trace, and may be tensors.

    Attributes:
        name: For reports.
        access: What it needs of the model: `"white-box"`, `"gate-aware"` or `"transfer"`.
        passes: What it costs, in forward passes. A backward pass counts as two.
    """

    name: ClassVar[str]
    access: ClassVar[str] = "white-box"
    passes: ClassVar[int] = 3

    def __call__(
        self, classifier: Classifier, loss: Loss, points: np.ndarray, data: Any
    ) -> GradientResult:
        """From a host loop, as NumPy arrays. The model is traced once for each kind and loss.

        Args:
            points: One batch of flattened images.
            data: For `loss`: any nest of arrays that lead with the batch.
        """
        self.require_possible(classifier)
        kind = type(self)

        def traced(settings: list[Tensor], points: Tensor, data: Any) -> GradientResult:
            return kind(*settings).in_graph(classifier, loss, points, data)

        settings = [np.asarray(getattr(self, e.name), "float32") for e in dataclasses.fields(self)]
        found = classifier.compiled((kind, loss), traced)(settings, points, data)
        return GradientResult(*map(np.array, found))

    @abstractmethod
    def in_graph(
        self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any
    ) -> GradientResult:
        """As calling it, but inside the caller's trace."""

    def sampled_logits(self, classifier: Classifier, points: np.ndarray) -> np.ndarray:
        """`GradientResult.sampled_logits` alone, for a step that needs no gradient."""
        return classifier.predict_logits(points)[:, None]

    def faded(self, share: Any) -> Self:
        """With that share of its softening. An attack ends at 0, close to the exact gradient."""
        return self

    def obstacle(self, classifier: GraphModel) -> str | None:
        """Why it cannot be taken of this classifier, if it cannot."""
        return classifier.obstacle and f"the model gives no gradients: {classifier.obstacle}"

    def applies_to(self, classifier: Classifier) -> bool:
        """Whether it can be taken, and the model has what it is meant for."""
        return self.obstacle(classifier) is None

    def require_possible(self, classifier: GraphModel) -> None:
        if obstacle := self.obstacle(classifier):
            raise InputError(f"The {self.name} gradient cannot be taken, because {obstacle}.")


@dataclass(frozen=True)
class Exact(Gradient):
    """The model's own gradient."""

    name = "exact"

    def in_graph(
        self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any
    ) -> GradientResult:
        gradient, found = backend.input_gradient(objective(classifier.logits, loss, data), points)
        return GradientResult.of_one_pass(gradient, *found)


def _as_routed() -> contextlib.AbstractContextManager[Routing]:
    """Keeps the caller's routing, and collects the gates of this pass alone."""
    outer = current_routing()
    return routing(
        outer.domains,
        mixture=outer.mixture,
        temperature=outer.temperature,
        record_gates=outer.record_gates,
    )


def objective(
    logits_at: Callable[[Tensor], Tensor],
    loss: Loss,
    data: Any,
    routed: Callable[[], contextlib.AbstractContextManager[Routing]] = _as_routed,
) -> Callable[[Tensor], tuple[Tensor, tuple[Tensor, Tensor]]]:
    """For `backend.input_gradient`: from points to their losses, and to `(losses, logits)`."""

    def at(points: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        with routed() as seen:
            logits = logits_at(points)
        losses = loss(logits, seen.gate_logits, data)
        return losses, (losses, logits)

    return at


def real_logits(classifier: GraphModel, points: Tensor) -> Tensor:
    """One more pass, for a gradient that went through something else."""
    return classifier.logits(ops.stop_gradient(points))


def require_not_negative(name: str, value: Any) -> None:
    """A tensor or an array passes unseen."""
    is_number = isinstance(value, Real) and 0 <= float(value) < np.inf
    if not is_number and (isinstance(value, Real) or not hasattr(value, "shape")):
        raise InputError(f"`{name}` must be a finite number, 0 or more; got {value!r}.")
