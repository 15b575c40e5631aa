"""The classifier as a training step calls it: through one branch, and on rewritten copies."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Self

import keras
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks.objectives import Objective
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.calling.keras_model import KerasSource
from gbn_keras.gradients import Gradient, GradientResult
from gbn_keras.layers.routing import routing
from gbn_keras.rewriting import Rule, inference_rules, rewrite, training_rules
from gbn_keras.rewriting.batch_last import BatchLast, suits_batch_last

# In float16 an attack's gradient would underflow. A power of two changes nothing else.
GRADIENT_SCALE = 64.0


def _batch_last_rules() -> list[Rule]:
    return [BatchLast()]


@dataclass(frozen=True)
class TrainingClassifier:
    """Lasts for one trace of a step.

    Attributes:
        base: Calls the model as it is, in its training precision.
        image_shape: Of this batch, as a model may take several.
        may_fuse: Whether the step runs often enough to repay XLA's compilation.
        domain: The branch that inference goes through. By default the gates choose.
    """

    base: Classifier
    image_shape: tuple[int, ...]
    may_fuse: bool = True
    domain: int | Tensor | None = None
    is_fused: bool = False
    copies: dict[Hashable, keras.Model] = field(default_factory=dict)
    # XLA takes seconds to compile, so the norms and branches share one program.
    programs: dict[Hashable, Callable[..., Any]] = field(default_factory=dict)

    has_own_backward = False

    @property
    def obstacle(self) -> str | None:
        return self.base.obstacle

    @property
    def num_domains(self) -> int:
        return self.base.num_domains

    @property
    def surrogate(self) -> None:
        return None

    @property
    def model(self) -> keras.Model:
        assert isinstance(self.base.source, KerasSource)
        return self.base.source.model

    @property
    def penalties(self) -> list[Tensor]:
        """The layers' own losses, in the last call of `logits`."""
        return self._rewritten(inference_rules).losses

    def through(self, domain: int | Tensor | None) -> Self:
        return dataclasses.replace(self, domain=domain)

    def logits(self, images: Tensor, *, backward: Gradient | None = None) -> Tensor:
        """In inference mode. They give the weights no gradient to rely on."""
        # Without a branch of its own, a gate-aware attack's routing must reach the layers.
        branch = contextlib.nullcontext() if self.domain is None else routing(self.domain)
        fast = self._rewritten(_batch_last_rules if self.is_fused else inference_rules)
        with branch:
            return self._logits(fast, images, training=False)

    def training_logits(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits of a pass that moves the statistics, and the layers' penalties."""
        fast = self._rewritten(training_rules)
        return self._logits(fast, images, training=True), fast.losses

    def _logits(self, copy: keras.Model, images: Tensor, training: bool) -> Tensor:
        shaped = ops.reshape(images, (-1, *self.image_shape))
        return self.base.through(copy).logits(shaped, training)

    def _rewritten(self, rules: Callable[[], list[Rule]]) -> keras.Model:
        if rules not in self.copies:
            # An eager step would spend more on copying than it saves.
            may_copy = self.base.is_copyable and backend.is_tracing(())
            self.copies[rules] = rewrite(self.model, rules() if may_copy else [])
        return self.copies[rules]

    def value_and_grad(
        self, gradient: Gradient, objective: Objective, point: Tensor
    ) -> GradientResult:
        uses_gates = self.domain is None
        is_fused = (
            self.may_fuse
            and self.base.is_copyable
            and backend.is_tracing(point)
            and suits_batch_last(self.model, uses_gates)
        )
        loss, data = objective

        def scaled(logits: Tensor, gates: list[Tensor], data: Any) -> Tensor:
            return GRADIENT_SCALE * loss(logits, gates, data)

        def value_and_grad(
            domain: Any, settings: dict[str, Any], point: Tensor, data: Any
        ) -> GradientResult:
            model = dataclasses.replace(self, domain=domain, is_fused=is_fused)
            found = type(gradient)(**settings).in_graph(model, scaled, point, data)
            return found._replace(sampled_logits=())

        if not is_fused:
            return value_and_grad(self.domain, vars(gradient), point, data)
        program = self.programs.setdefault(
            (type(gradient), loss, uses_gates), backend.fused(value_and_grad)
        )
        domain = None if uses_gates else ops.convert_to_tensor(self.domain)
        return program(domain, vars(gradient), point, data)
