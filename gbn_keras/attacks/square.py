"""The Square attack (Andriushchenko et al., 2020; in l1, Croce and Hein, 2021)."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Problem
from gbn_keras.attacks.best import Trial
from gbn_keras.attacks.iterative import IterativeAttack
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.threat import L1, L2, Linf, Norm
from gbn_keras.threat.solvers import TINY, row_max

FIRST_AREA = 0.8
AREA_HALVES_AFTER = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class Kept(NamedTuple):
    point: Tensor
    margin: Tensor


class Draw(NamedTuple):
    """A proposal's random part. The first three are `(1, positions, 1)`."""

    window: Tensor
    pattern: Tensor  # in the window
    source: Tensor  # a second window, whose share of the radius moves to the first
    signs: Tensor  # (batch, 1, channels)


@dataclass(frozen=True, kw_only=True)
class Square(IterativeAttack):
    """Random search that changes one square at a time. It needs the logits and no gradient.

    Args:
        queries: Squares tried in one run.
    """

    queries: int = 5000

    access = "black-box"

    @property
    def iterations(self) -> int:
        return self.queries + 1

    def as_traced(self) -> Self:
        return replace(super().as_traced(), queries=1)

    def start(self, classifier: Classifier, problem: Problem, seed: Tensor) -> Kept:
        height, width, channels = _grid(classifier)
        count = ops.shape(problem.images)[0]
        if self.norm == "linf":
            stripes = ops.tile(_signs((count, 1, width, channels), seed), (1, height, 1, 1))
            change = ops.reshape(stripes, (count, height * width * channels))
        else:
            side = max(min(height, width) // 5, 1)
            rows, columns = -(-height // side), -(-width // side)
            signs = _signs((count, rows, 1, columns, 1, channels), seed)
            tiles = signs * _bump_pair(side, self.geometry.order)[:, None, :, None]
            tiled = ops.reshape(tiles, (count, rows * side, columns * side, channels))
            change = ops.reshape(tiled[:, :height, :width], (count, height * width * channels))
            if self.norm == "l2":
                change *= problem.radius / L2.measure(change)
        point = self.geometry.project(problem.images + change, problem.images, problem.radius)
        return Kept(point, ops.full_like(problem.radius, -np.inf))

    def step(
        self, classifier: Classifier, problem: Problem, state: Kept, index: Tensor, seed: Tensor
    ) -> tuple[Kept, Trial]:
        height, width, channels = _grid(classifier)
        draws = backend.uniform((5,), seed)
        signs = _signs((ops.shape(state.point)[0], 1, channels), backend.fold_seed(seed, 0))
        window, pattern, source = _windows(*self._tables(height, width), index, draws)
        draw = Draw(window, pattern, source, signs)
        propose = _flat_square if self.norm == "linf" else _moved_mass
        point = propose(self.geometry, problem, state, draw)
        logits = classifier.logits(point)
        margin = losses.margin(logits, problem.labels)[:, None]
        wins = margin > state.margin
        kept = Kept(ops.where(wins, point, state.point), ops.where(wins, margin, state.margin))
        return kept, Trial(point, logits)

    def _tables(self, height: int, width: int) -> tuple[Tensor, Tensor]:
        """For each stage, the square's side, and its pattern both ways in the top left corner."""
        areas = FIRST_AREA / 2 ** np.arange(len(AREA_HALVES_AFTER) + 1)
        sides = np.maximum(np.sqrt(areas * height * width).round().astype("int32"), 1)
        if self.norm != "linf":
            sides = np.maximum(sides, 3) | 1
        sides = np.minimum(sides, min(height, width))
        patterns = np.zeros((len(sides), 2, height, width), "float32")
        if self.norm != "linf":
            for stage, side in enumerate(sides):
                pair = _bump_pair(side, self.geometry.order)
                patterns[stage, :, :side, :side] = pair, pair.T
        return ops.convert_to_tensor(sides), ops.convert_to_tensor(patterns)


def _grid(classifier: Classifier) -> tuple[int, int, int]:
    shape = (*classifier.image_shape, 1, 1)
    return shape[0], shape[1], int(np.prod(shape[2:]))


def _signs(shape: tuple[Tensor, ...], seed: Tensor) -> Tensor:
    return ops.where(backend.uniform(shape, seed) < 0.5, -1.0, 1.0)


def _bump_pair(side: int, order: float) -> np.ndarray:
    """A unit-norm square: a positive bump above a negative one, each rising ring by ring."""

    def bump(rows: int) -> np.ndarray:
        down, across = (np.abs(np.arange(size) - size // 2) for size in (rows, side))
        rises = np.arange(1.0, side // 2 + 2) ** (-4 if order == 1 else -2)
        heights = rises[::-1].cumsum()[::-1][np.maximum.outer(down, across)]
        return heights / np.linalg.norm(heights.ravel(), order) if rows else heights

    pair = np.concatenate([bump(side // 2), -bump(side - side // 2)])
    return (pair / np.linalg.norm(pair.ravel(), order)).astype("float32")


@backend.fused
def _windows(
    sides: Tensor, patterns: Tensor, index: Tensor, draws: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    stage = ops.sum(ops.cast(index - 1 > ops.convert_to_tensor(AREA_HALVES_AFTER), "int32"))
    side = ops.take(sides, stage)

    def offsets(size: int, draw: Tensor) -> Tensor:
        corner = ops.cast(draw * ops.cast(size - side + 1, "float32"), "int32")
        return ops.mod(ops.arange(size, dtype="int32") - corner, size)

    def mask(down: Tensor, across: Tensor) -> Tensor:
        inside = ops.logical_and(down[:, None] < side, across[None] < side)
        return ops.reshape(ops.cast(inside, "float32"), (1, -1, 1))

    height, width = patterns.shape[2:]
    down, across = offsets(height, draws[0]), offsets(width, draws[1])
    pattern = ops.take(ops.take(patterns, stage, axis=0), ops.cast(draws[4] < 0.5, "int32"), axis=0)
    pattern = ops.take(ops.take(pattern, down, axis=0), across, axis=1)
    source = mask(offsets(height, draws[2]), offsets(width, draws[3]))
    return mask(down, across), ops.reshape(pattern, (1, -1, 1)), source


def _unless_untried(state: Kept, proposal: Tensor) -> Tensor:
    return ops.where(state.margin > -np.inf, proposal, state.point)


@backend.fused
def _flat_square(norm: type[Norm], problem: Problem, state: Kept, draw: Draw) -> Tensor:
    push = 2 * problem.radius * ops.reshape(draw.window * draw.signs, ops.shape(state.point))
    forward, backward = (
        Linf.project(state.point + step, problem.images, problem.radius) for step in (push, -push)
    )
    # A square that changes nothing would waste the query.
    changes = row_max(ops.abs(forward - state.point)) > 1e-7
    return _unless_untried(state, ops.where(changes, forward, backward))


@backend.fused
def _moved_mass(norm: type[Norm], problem: Problem, state: Kept, draw: Draw) -> Tensor:
    channels, is_l1 = draw.signs.shape[-1], norm is L1
    flat_change = state.point - problem.images
    change = ops.reshape(flat_change, (-1, draw.window.shape[1], channels))

    def mass(values: Tensor) -> Tensor:
        return ops.sum(ops.abs(values) if is_l1 else ops.square(values), axis=1, keepdims=True)

    def length(mass: Tensor) -> Tensor:
        return mass if is_l1 else ops.sqrt(mass)

    def unit(values: Tensor) -> Tensor:
        return values / (length(mass(values)) + 1e-12)

    both = ops.maximum(draw.window, draw.source)
    unspent = ops.relu(problem.radius**norm.order - ops.sum(mass(change), axis=2))[:, None]
    budget = length(unspent / channels + mass(change * both))
    fresh = unit(draw.pattern * draw.signs + unit(change * draw.window)) * budget
    # In l1 the overshoot lets the projection drop the weakest pixels elsewhere.
    change = change * (1 - both) + (channels * fresh if is_l1 else fresh)
    change = ops.reshape(change, ops.shape(flat_change))
    if is_l1:
        proposal = L1.project(problem.images + change, problem.images, problem.radius)
    else:
        stretch = problem.radius / ops.maximum(L2.measure(change), TINY)
        proposal = ops.clip(problem.images + stretch * change, 0.0, 1.0)
    return _unless_untried(state, proposal)
