"""Attacks that raise a loss within the ball, and the driver that runs them inside a graph."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.attacks import losses, objectives
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.gradient import FINAL_CHECK, GradientAttack, Update, as_table, row_of
from gbn_keras.attacks.objectives import Objective
from gbn_keras.backend import Tensor
from gbn_keras.gradients import Gradient, GradientResult
from gbn_keras.threat import Norm
from gbn_keras.threat.solvers import without_nan

finite = backend.fused(without_nan)

# The loss and its gradient at some points, in the caller's graph.
ValueAndGrad = Callable[[Gradient, Objective, Tensor], GradientResult]


@dataclass(frozen=True, kw_only=True)
class AscentAttack(GradientAttack):
    """An attack that raises a loss by one rule, and so can also make training examples.

    Args:
        loss: From logits and labels to the per-example loss to raise, for an attack without
            target classes. By default cross-entropy.
    """

    loss: Callable[[Tensor, Tensor], Tensor] | None = None

    # Whether `early_stop` also holds a misclassified training example where it is.
    stops_in_training: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss is not None and max(self.target_ranks) != losses.UNTARGETED:
            raise InputError(f"{type(self).__name__} aims at target classes, and takes no `loss`.")

    @abstractmethod
    def schedule(self) -> Sequence[Update]:
        """One run in training. Its updates have one rule, and all take the gradient."""

    def updates(self) -> Sequence[Update]:
        return [*self.schedule(), FINAL_CHECK]

    def result(self, state: Any) -> Tensor:
        """The point to train on."""
        return state.point

    def objective(self, problem: Problem) -> Objective:
        usual = super().objective(problem)
        return usual if self.loss is None else usual._replace(loss=objectives.OfLabels(self.loss))

    def training_obstacle(self) -> str | None:
        """Why it cannot make training examples with these settings."""
        return "training has no surrogate" if self.gradient.access == "transfer" else None


def with_drawn_runs(
    attack: AscentAttack,
    problem: Problem,
    clean_logits: Callable[[], Tensor],
    num_domains: int,
    seed: Tensor,
) -> Problem:
    """Gives each image one of the target classes and variants that an evaluation tries in turn."""

    def draw(count: int, number: int) -> Tensor:
        chance = backend.uniform(ops.shape(problem.labels), backend.fold_seed(seed, number))
        return ops.minimum(ops.cast(chance * count, "int32"), count - 1)

    variants = np.array(attack.variants(num_domains), "int32")
    problem = problem._replace(variant=ops.take(variants, draw(len(variants), 1)))
    if max(attack.target_ranks) == losses.UNTARGETED and attack.access != "gate-aware":
        return problem
    logits = ops.stop_gradient(clean_logits())
    if not (ranks := attack.ranks_among(logits.shape[1])):
        raise InputError(f"The model has too few classes for the ranks {attack.target_ranks}.")
    targets = losses.rivals_ranked(logits, problem.labels, ranks)
    return problem._replace(
        target=ops.take_along_axis(targets, draw(len(ranks), 0)[:, None], axis=1)[:, 0],
        logit_scale=ops.std(logits, axis=1, keepdims=True) + 1e-6,
    )


def ascend(
    attack: AscentAttack, value_and_grad: ValueAndGrad, problem: Problem, seed: Tensor
) -> Tensor:
    """The driver for training: one whole run in the caller's graph, to the point to train on."""
    updates, objective = attack.schedule(), attack.objective(problem)
    stops = attack.stops_in_training and attack.early_stop
    table = as_table(updates)

    def step(loop: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        index, state = loop
        settings, softening = row_of(table, index)
        result = value_and_grad(attack.gradient_for(problem, softening), objective, state.point)
        result = result._replace(gradient=finite(result.gradient))
        own_seed = backend.fold_seed(seed, index)
        moved = updates[0].rule(attack.geometry, problem, state, result, settings, own_seed)
        if stops:
            is_wrong = losses.margin(result.logits, problem.labels)[:, None] > 0
            moved = moved._replace(point=ops.where(is_wrong, state.point, moved.point))
        return index + 1, moved

    start = (0, attack.init(problem, problem.images, seed))
    return attack.result(backend.while_loop(lambda loop: loop[0] < len(updates), step, start)[1])


def to_linear_optimum(
    norm: type[Norm], problem: Problem, state: Any, result: GradientResult, *_: Any
) -> Any:
    """The rule that goes to the point which would be best if the model were linear."""
    return state._replace(point=norm.best_point(result.gradient, problem.images, problem.radius))
