"""The classifier in its training precision, as the network that attacks take."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.gradient import GradientAttack
from gbn_keras.backend import Tensor
from gbn_keras.calling.adapter import Adapter
from gbn_keras.gradients.ascent import ascent
from gbn_keras.layers.fast_paths import fast_inference
from gbn_keras.layers.fused_paths import fused_inference, pays_to_fuse
from gbn_keras.layers.routing import routing

# In float16 an attack's gradient would underflow. A power of two changes nothing else.
GRADIENT_SCALE = 64.0


@dataclass(frozen=True)
class Learner:
    classifier: keras.Model
    image_shape: tuple[int, ...]
    adapter: Adapter
    may_fuse: bool = True
    domain: int | Tensor | None = None
    is_fused: bool = False
    # XLA takes seconds to compile, so the norms and branches share one program.
    programs: dict[Hashable, Callable[..., Any]] = field(default_factory=dict)

    def through(self, domain: int | Tensor | None) -> "Learner":
        return dataclasses.replace(self, domain=domain)

    def forward(self, images: Tensor, training: bool) -> Tensor:
        return self.adapter.logits(ops.reshape(images, (-1, *self.image_shape)), training)

    def logits(self, images: Tensor) -> Tensor:
        # Without a branch of its own, a gate-aware attack's routing must reach the layers.
        branch = contextlib.nullcontext() if self.domain is None else routing(self.domain)
        with branch, (fused_inference if self.is_fused else fast_inference)(self.classifier):
            return self.forward(images, training=False)

    def climb(
        self, attack: GradientAttack, problem: Problem, point: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        uses_gates = self.domain is None
        is_fused = self.may_fuse and pays_to_fuse(self.classifier, uses_gates)
        # A program is shared by objective and loss, and these have settings besides.
        is_fused &= attack.access != "gate-aware"

        def climb(domain: Any, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            network = dataclasses.replace(self, domain=domain, is_fused=is_fused)

            def scaled(at: Tensor) -> tuple[Tensor, Tensor]:
                loss, logits = attack.objective(network, problem, at)
                return GRADIENT_SCALE * loss, logits

            return ascent(scaled, point)

        if not is_fused:
            return climb(self.domain, problem, point)
        key = (type(attack).objective, attack.loss, uses_gates)
        program = self.programs.setdefault(key, backend.fused(climb))
        return program(None if uses_gates else ops.convert_to_tensor(self.domain), problem, point)
