"""The Carlini and Wagner (2017) attacks."""

from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from gbn_keras.attacks import losses
from gbn_keras.attacks.adam import Adam, adam_direction, fresh_adam
from gbn_keras.attacks.base import Network, Problem, Trial
from gbn_keras.attacks.iterative import IterativeAttack
from gbn_keras.backend import Tensor, fused
from gbn_keras.gradients.ascent import ascent
from gbn_keras.threat.solvers import row_sum

PATIENCE = 200  # steps without a lower loss, after which a search ends


class Descent(NamedTuple):
    """One optimisation, at a fixed weight."""

    place: Tensor  # the image in tanh space
    adam: Adam
    lowest_loss: Tensor
    stalled: Tensor
    has_fooled: Tensor


class Search(NamedTuple):
    descent: Descent
    origin: Tensor
    weight: Tensor  # of the margin, against the distance
    too_light: Tensor
    heavy_enough: Tensor
    finished: Tensor  # descents


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(IterativeAttack):
    """Adam in tanh space on `distance + weight * shortfall of the margin`, searching the weight.

    In l2 the distance is the squared length. In linf it is the total excess over the radius.

    Args:
        steps: The most in one descent. An example's descent ends early when its loss stalls.
        searches: Descents, each with a new weight.
        step_size: Adam's learning rate.
    """

    steps: int = 10_000
    searches: int = 9
    step_size: float = 0.01

    norms = ("l2", "linf")

    @property
    def iterations(self) -> int:
        return self.steps * self.searches

    @property
    def passes_per_step(self) -> float:
        return 3 if self.norm == "l2" else 4

    def start(self, network: Network, problem: Problem, seed: Tensor) -> Search:
        drawn = self.geometry.sample(problem.images, problem.radius / 2, seed)
        point = ops.where(problem.restart[:, None] > 0, drawn, problem.images)
        origin = ops.arctanh((2 * point - 1) * 0.999)
        zeros = ops.zeros_like(problem.radius)
        return Search(_descent_from(origin), origin, zeros + 0.01, zeros, zeros + np.inf, zeros)

    def step(
        self, network: Network, problem: Problem, state: Search, index: Tensor, seed: Tensor
    ) -> tuple[Search, Trial]:
        def loss_at(place: Tensor) -> tuple[Tensor, Trial]:
            point = (ops.tanh(place) + 1) / 2
            logits, change = network.logits(point), ops.abs(point - problem.images)
            excess = ops.square(change) if self.norm == "l2" else ops.relu(change - problem.radius)
            shortfall = ops.relu(-losses.margin(logits, problem.labels))[:, None]
            return row_sum(excess) + state.weight * shortfall, Trial(point, logits)

        gradient, loss, trial = ascent(loss_at, state.descent.place)
        is_wrong = losses.margin(trial.logits, problem.labels)[:, None] > 0
        if self.norm == "linf":
            # The penalty leaves pixels a hair outside the ball.
            point = self.geometry.project(trial.point, problem.images, problem.radius)
            trial = Trial(point, network.logits(point))
        limits = ops.convert_to_tensor((self.step_size, self.steps), "float32")
        return _descend(state, gradient, loss, is_wrong, limits), trial

    def has_given_up(self, state: Search) -> Tensor:
        return state.finished[:, 0] >= self.searches


def _descent_from(origin: Tensor) -> Descent:
    zeros = ops.zeros_like(origin[:, :1])
    return Descent(origin, fresh_adam(origin), zeros + np.inf, zeros, zeros > 0)


@fused
def _descend(
    state: Search, gradient: Tensor, loss: Tensor, is_wrong: Tensor, limits: Tensor
) -> Search:
    step_size, steps = limits[0], limits[1]
    before = state.descent
    direction, adam = adam_direction(before.adam, gradient)
    improves = loss < 0.9999 * before.lowest_loss
    descent = Descent(
        before.place - step_size * direction,
        adam,
        ops.where(improves, loss, before.lowest_loss),
        ops.where(improves, 0.0, before.stalled + 1),
        ops.logical_or(before.has_fooled, is_wrong),
    )
    too_light = ops.where(descent.has_fooled, state.too_light, state.weight)
    heavy_enough = ops.where(descent.has_fooled, state.weight, state.heavy_enough)
    weight = ops.where(ops.isinf(heavy_enough), 10 * state.weight, (too_light + heavy_enough) / 2)
    following = Search(
        _descent_from(state.origin),
        state.origin,
        weight,
        too_light,
        heavy_enough,
        state.finished + 1,
    )
    ends = ops.logical_or(descent.stalled >= PATIENCE, adam.count >= steps)
    return keras.tree.map_structure(
        lambda new, old: ops.where(ends, new, old), following, state._replace(descent=descent)
    )
