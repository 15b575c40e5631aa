"""What a method can use during one training step."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from keras import ops

from gbn_core.errors import InputError, require_choice
from gbn_keras import backend
from gbn_keras.attacks import GateEvasion
from gbn_keras.attacks.ascent import AscentAttack, ascend, finite, with_drawn_runs
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.losses import UNTARGETED
from gbn_keras.attacks.objectives import Objective, Targets, target_lead
from gbn_keras.backend import Tensor
from gbn_keras.gradients import Exact, GradientResult
from gbn_keras.methods.memory import Memory
from gbn_keras.methods.training_classifier import TrainingClassifier
from gbn_keras.threat import ThreatModel


class AttackSettings(Protocol):
    """What a step asks of its method."""

    def training_attack(self, norm: str) -> AscentAttack: ...

    def num_domains(self, threat: ThreatModel) -> int: ...


@dataclass
class Step:
    """One batch, and the tools to attack and score it. All of it runs inside the compiled step.

    Attributes:
        images: The clean batch, float32 in [0, 1].
        labels: Its int32 class numbers.
        threat: The norms to train on.
        loss: From logits to each example's loss, as `compile` set it.
        warmup: The multiple of each radius that is in force, from 0 to the method's `robustness`.
        memory: What `Method.make_memory` returned.
    """

    images: Tensor
    labels: Tensor
    threat: ThreatModel
    loss: Callable[[Tensor], Tensor]
    warmup: Tensor
    memory: Memory
    method: AttackSettings
    classifier: TrainingClassifier
    weights: Tensor
    seed: Tensor
    draws: int = 0

    @property
    def count(self) -> Tensor:
        """Examples on this replica."""
        return ops.cast(ops.shape(self.labels)[0], "float32")

    def total_loss(self, losses: Tensor, penalties: list[Tensor]) -> Tensor:
        """This replica's share of the weighted mean loss and of the layers' penalties."""
        whole = ops.maximum(backend.sum_over_replicas(self.count), 1.0)
        penalty = sum(ops.sum(ops.cast(each, "float32")) for each in penalties)
        total = ops.sum(losses * self.weights) + penalty * self.count
        return ops.where(self.count > 0, total / whole, 0.0)

    def usable(self, gradients: list[Tensor]) -> list[Tensor]:
        """The gradients; zeros on a replica that got no example, where they can be NaN."""
        if backend.replica_count() == 1:
            return gradients
        return [ops.where(self.count > 0, gradient, 0.0) for gradient in gradients]

    def fresh_seed(self) -> Tensor:
        self.draws += 1
        return backend.fold_seed(self.seed, self.draws)

    def uniform(self, shape: tuple[Tensor, ...] = ()) -> Tensor:
        """Random numbers in [0, 1), fixed by the run's seed, the step and the replica."""
        return backend.uniform(shape, self.fresh_seed())

    def logits(self, images: Tensor, domain: int | None = None) -> Tensor:
        """Inference-mode logits, through one branch or by default through the gates."""
        return self.classifier.through(domain).logits(images)

    def value_and_grad(
        self, points: Tensor, labels: Tensor, domain: int | Tensor | None = None
    ) -> GradientResult:
        """At flattened `points`: the inference-mode logits, and the cross-entropy's gradient."""
        objective = Objective(target_lead, Targets(labels, labels * 0 + UNTARGETED))
        found = self.classifier.through(domain).value_and_grad(Exact(), objective, points)
        return found._replace(gradient=finite(found.gradient))

    def problem(self, norm: str) -> Problem:
        flat = ops.reshape(self.images, (-1, self.pixels))
        radius = ops.ones_like(flat[:, :1]) * (self.warmup * self.threat.radii[norm])
        zeros = self.labels * 0
        return Problem(
            flat, self.labels, radius, zeros + UNTARGETED, zeros, zeros, ops.ones_like(radius)
        )

    @property
    def pixels(self) -> int:
        return math.prod(self.classifier.image_shape)

    def as_images(self, points: Tensor) -> Tensor:
        return ops.stop_gradient(ops.reshape(points, (-1, *self.classifier.image_shape)))

    def attack(
        self,
        norm: str,
        domain: int | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """The batch under the method's training attack, with the model in inference mode.

        Args:
            norm: One of the threat's.
            domain: The branch to attack through. By default the gates choose.
            loss: From logits and labels to each example's loss. By default cross-entropy.
        """
        require_choice("The norm of `step.attack`", norm, self.threat.norms)
        attack = self.method.training_attack(norm)
        return self.run(dataclasses.replace(attack, loss=loss or attack.loss), domain)

    def run(self, attack: AscentAttack, domain: int | None = None) -> Tensor:
        """The batch under an attack of your own choice, at the threat's radius for its norm.

        Of an attack's branches, temperatures or target classes, each image draws one.
        """
        self._require_usable(attack, domain)
        model, domains = self.classifier.through(domain), self.method.num_domains(self.threat)
        if attack.gradient != Exact() or attack.access == "gate-aware":
            # The fused program knows the layers' plain inference alone.
            model = dataclasses.replace(model, may_fuse=False)
        if isinstance(attack, GateEvasion) and attack.branch is None:
            own = min(self.threat.domain(attack.norm), domains - 1)
            attack = dataclasses.replace(attack, branch=own)
        seed = self.fresh_seed()
        problem = with_drawn_runs(
            attack, self.problem(attack.norm), lambda: model.logits(self.images), domains, seed
        )
        return self.as_images(ascend(attack, model.value_and_grad, problem, seed))

    def _require_usable(self, attack: AscentAttack, domain: int | None) -> None:
        name = type(attack).__name__
        if not isinstance(attack, AscentAttack):
            raise InputError(
                f"{name} cannot make training examples. Use PGD, ShrinkingPGD or a kind of APGD."
            )
        if obstacle := attack.training_obstacle():
            raise InputError(f"{name} cannot make training examples, because {obstacle}.")
        if attack.norm not in self.threat.norms:
            raise InputError(f"{name} is in {attack.norm}, and the threat has no such radius.")
        if attack.access != "gate-aware":
            return
        if self.method.num_domains(self.threat) < 2:
            raise InputError(f'{name} needs gates. Set normalization = "gbn" on the method.')
        if domain is not None:
            raise InputError(f"{name} routes the batch itself. Give `step.run` no domain.")
