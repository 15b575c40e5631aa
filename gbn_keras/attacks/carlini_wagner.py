"""The Carlini and Wagner (2017) attacks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from gbn_keras.adam import Adam, adam_direction, fresh_adam
from gbn_keras.attacks import losses, objectives
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.gradient import GradientAttack, Update
from gbn_keras.attacks.objectives import Objective, Targets
from gbn_keras.backend import Tensor
from gbn_keras.gradients import GradientResult
from gbn_keras.threat import L2, Norm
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
    point: Tensor
    descent: Descent
    origin: Tensor
    weight: Tensor  # of the margin, against the distance
    too_light: Tensor
    heavy_enough: Tensor
    finished: Tensor  # descents


class Limits(NamedTuple):
    step_size: Tensor
    steps: Tensor


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(GradientAttack):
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

    def objective(self, problem: Problem) -> Objective:
        return Objective(objectives.untargeted_lead, Targets(problem.labels, problem.target))

    def init(self, problem: Problem, origins: Tensor, seed: Tensor) -> Search:
        drawn = self.geometry.sample(problem.images, problem.radius / 2, seed)
        point = ops.where(problem.restart[:, None] > 0, drawn, problem.images)
        origin = ops.arctanh((2 * point - 1) * 0.999)
        zeros = ops.zeros_like(problem.radius)
        descent = _descent_from(origin)
        return Search(_image(origin), descent, origin, zeros + 0.01, zeros, zeros + np.inf, zeros)

    def updates(self) -> list[Update]:
        step = [Update(_descend, Limits(self.step_size, self.steps))]
        if self.norm == "linf":
            step.append(Update(_unproject, needs_gradient=False))
        return step * (self.steps * self.searches)

    def has_given_up(self, state: Search) -> Tensor:
        return state.finished[:, 0] >= self.searches


def _image(place: Tensor) -> Tensor:
    return (ops.tanh(place) + 1) / 2


def _unproject(norm: type[Norm], problem: Problem, state: Search, *_: Any) -> Search:
    return state._replace(point=_image(state.descent.place))


def _cost(
    norm: type[Norm], problem: Problem, state: Search, result: GradientResult
) -> tuple[Tensor, Tensor]:
    """`distance + weight * shortfall`, and its gradient in tanh space."""
    change = state.point - problem.images
    if norm is L2:
        excess, pull = ops.square(change), 2 * change
    else:
        excess = ops.relu(ops.abs(change) - problem.radius)
        pull = ops.sign(change) * ops.sign(excess)
    shortfall = ops.relu(-losses.margin(result.logits, problem.labels))[:, None]
    gradient = pull - state.weight * ops.sign(shortfall) * result.gradient
    stretch = (1 - ops.square(ops.tanh(state.descent.place))) / 2
    return row_sum(excess) + state.weight * shortfall, gradient * stretch


def _descent_from(origin: Tensor) -> Descent:
    zeros = ops.zeros_like(origin[:, :1])
    return Descent(origin, fresh_adam(origin), zeros + np.inf, zeros, zeros > 0)


def _descend(
    norm: type[Norm],
    problem: Problem,
    state: Search,
    result: GradientResult,
    limits: Limits,
    seed: Tensor,
) -> Search:
    loss, gradient = _cost(norm, problem, state, result)
    is_wrong = losses.margin(result.logits, problem.labels)[:, None] > 0
    before = state.descent
    direction, adam = adam_direction(before.adam, gradient)
    improves = loss < 0.9999 * before.lowest_loss
    descent = Descent(
        before.place - limits.step_size * direction,
        adam,
        ops.where(improves, loss, before.lowest_loss),
        ops.where(improves, 0.0, before.stalled + 1),
        ops.logical_or(before.has_fooled, is_wrong),
    )
    too_light = ops.where(descent.has_fooled, state.too_light, state.weight)
    heavy_enough = ops.where(descent.has_fooled, state.weight, state.heavy_enough)
    weight = ops.where(ops.isinf(heavy_enough), 10 * state.weight, (too_light + heavy_enough) / 2)
    following = Search(
        state.point,
        _descent_from(state.origin),
        state.origin,
        weight,
        too_light,
        heavy_enough,
        state.finished + 1,
    )
    ends = ops.logical_or(descent.stalled >= PATIENCE, adam.count >= limits.steps)
    state = keras.tree.map_structure(
        lambda new, old: ops.where(ends, new, old), following, state._replace(descent=descent)
    )
    point = _image(state.descent.place)
    if norm is not L2:
        # The penalty leaves pixels a hair outside the ball, so the projection is tried first.
        point = norm.project(point, problem.images, problem.radius)
    return state._replace(point=point)
