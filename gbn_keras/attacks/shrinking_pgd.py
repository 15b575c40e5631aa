"""PGD in a ball that shrinks to the real one: the main attack of `quick` and `standard`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras import backend
from gbn_keras.attacks.ascent import AscentAttack, to_linear_optimum
from gbn_keras.attacks.base import Hints, Problem
from gbn_keras.attacks.gradient import FINAL_CHECK, Update
from gbn_keras.attacks.losses import UNTARGETED
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.gradients import Exact, Gradient, GradientResult, Loss, SoftenedGates, softened_gates
from gbn_keras.gradients.base import GraphModel
from gbn_keras.threat import L1, L2, Norm
from gbn_keras.threat.solvers import TINY, row_max, row_sum

STARTS = ("image", "noise", "other-class", "known")
SHRINKING_SHARE = 0.45  # of a run, after which its ball is the real one
FIRST_STEP = {"l1": 0.7, "l2": 1.2, "linf": 1.5}  # in radii
LAST_STEP = 0.02  # as a share of the first


class ShrinkingState(NamedTuple):
    point: Tensor
    start_radius: Tensor  # (batch, 1), in radii


class Shrinking(NamedTuple):
    """One step's settings."""

    size: Tensor  # as a share of the step's ball
    exponent: Tensor  # of the start radius, which gives that ball in radii


@dataclass(frozen=True, kw_only=True)
class ShrinkingPGD(AscentAttack):
    """Multi-start targeted PGD in a ball that shrinks to the real one.

    Adversarial training bends a model's gradients near its images, so a short run that arrives from
    further out, or from an image of another class, finds what a long one from the image does not.

    Each run raises the logit of one wrong class above the label's, as in the MultiTargeted attack
    (Gowal et al., 2019), or else the cross-entropy. Its ball shrinks geometrically from
    `start_radius` to the real radius over the first 45% of the steps, much as l1-APGD's does in
    three phases (Croce and Hein, 2021). The step size falls along a cosine from 0.7 (l1), 1.2 (l2)
    or 1.5 (linf) times the ball's radius to 2% of that, and a softened gradient fades to the exact
    one along the same cosine. The last step goes to the point that would be best if the model were
    linear. Only points inside the real ball count.

    Args:
        steps: In one run.
        ranks: The wrong classes to aim at, one run for each, 0 being the likeliest. By default one
            run aims at any mistake.
        start: `"image"`; `"noise"`, within the first ball; `"other-class"`, the nearest of the
            given images that the model puts in the target class (a random one if there are
            restarts, and noise if there is none); or `"known"`, an example that an evaluation has
            found, whose class is then the target.
        start_radius: The first ball, in radii. It is widened to hold the start.
        sparse: Whether a step in l1 moves only the steepest pixels.
        step_size: Scales the steps.
    """

    steps: int = 25
    ranks: tuple[int, ...] = ()
    start: str = "image"
    start_radius: float = 1.0
    sparse: bool = False
    step_size: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.ranks, Sequence):
            raise InputError(f"`ranks` must be a tuple, such as (0, 1, 2); got {self.ranks!r}.")
        object.__setattr__(self, "ranks", tuple(self.ranks))
        for rank in self.ranks:
            require_count("ranks", rank, minimum=0)
        require_choice("start", self.start, STARTS)
        if self.start == "known" and self.ranks:
            raise InputError("A known example gives its own target class. Leave out `ranks`.")
        if not 1 <= self.start_radius < math.inf:
            raise InputError(
                f"`start_radius` is in radii, and must be at least 1; got {self.start_radius!r}."
            )
        super().__post_init__()

    @property
    def target_ranks(self) -> Sequence[int]:
        return self.ranks or (UNTARGETED,)

    def __call__(self, classifier: Any, images: Any, labels: Any, **options: Any) -> np.ndarray:
        if self.start == "known":
            raise InputError(
                'start="known" needs the examples that an evaluation has found. Choose another '
                "start, or call `gbn.evaluate`."
            )
        return super().__call__(classifier, images, labels, **options)

    def target_classes(
        self, classifier: Classifier, logits: np.ndarray, labels: np.ndarray, hints: Hints
    ) -> np.ndarray:
        if self.start != "known" or hints.known is None:
            return super().target_classes(classifier, logits, labels, hints)
        classes = classifier.predict_logits(hints.known).argmax(1)
        return np.where(classes == labels, UNTARGETED, classes)[:, None]

    def origins(self, problem: Problem, hints: Hints, random: np.random.Generator) -> np.ndarray:
        if self.start == "known" and hints.known is not None:
            return hints.known
        if self.start != "other-class" or hints.starting_images is None:
            return problem.images
        wanted = problem.images, problem.labels, problem.target
        if self.restarts > 1:
            return hints.starting_images.drawn(*wanted, random)
        return hints.starting_images.nearest(*wanted)

    def init(self, problem: Problem, origins: Tensor, seed: Tensor) -> ShrinkingState:
        point, images, wide = origins, problem.images, self.start_radius * problem.radius
        if self.start in ("noise", "other-class"):
            if self.norm == "l2":  # Unlike `sample`, this keeps the whole radius after clipping.
                noise = L2.project(images + backend.normal(ops.shape(images), seed), images, wide)
            else:
                noise = self.geometry.sample(images, wide, seed)
            point = ops.where(row_max(ops.abs(origins - images)) > 0, origins, noise)
        first_ball = ops.maximum(self.geometry.measure(point - images), wide)
        return ShrinkingState(point, first_ball / ops.maximum(problem.radius, TINY))

    def schedule(self) -> list[Update]:
        rule, updates = sparse_step if self.sparse and self.norm == "l1" else dense_step, []
        for index in range(self.steps):
            decay = (1 + math.cos(math.pi * index / self.steps)) / 2
            size = self.step_size * FIRST_STEP[self.norm] * (decay + LAST_STEP)
            exponent = max(1 - (index + 1) / (SHRINKING_SHARE * self.steps), 0)
            updates.append(Update(rule, Shrinking(size, exponent), softening=decay))
        return updates

    def updates(self) -> list[Update]:
        *steps, last = self.schedule()
        return [*steps, Update(to_linear_optimum, softening=last.softening), FINAL_CHECK]

    def training_obstacle(self) -> str | None:
        if self.start in ("image", "noise"):
            return super().training_obstacle()
        return f'the start "{self.start}" serves only in evaluation'


TRAINING_START_RADIUS = {"l1": 3.5, "l2": 2.0, "linf": 1.25}
TRAINING_TEMPERATURE = 2.2


@dataclass(frozen=True)
class _SoftenedPassOnly(SoftenedGates):
    """Training checks no point, so it saves the pass that gives the real model's logits."""

    def in_graph(
        self, classifier: GraphModel, loss: Loss, points: Tensor, data: Any
    ) -> GradientResult:
        with softened_gates(self.temperature):
            return Exact().in_graph(classifier, loss, points, data)


@dataclass(frozen=True, kw_only=True)
class MixedShrinkingPGD(ShrinkingPGD):
    """The training attack `"shrinking-pgd"`. Each image draws one of the runs that a suite tries.

    40% aim at any mistake, 35% at the likeliest wrong class and 25% at the second. In linf, 60% go
    through softened gates from the real ball, and the rest start from a ball of random width.
    """

    sparse: bool = True

    @property
    def target_ranks(self) -> Sequence[int]:
        return np.repeat([UNTARGETED, 0, 1], [8, 7, 5]).tolist()

    def variants(self, num_domains: int) -> Sequence[int]:
        """1 is through softened gates."""
        return (1, 1, 1, 0, 0) if self.norm == "linf" else (0,)

    def init(self, problem: Problem, origins: Tensor, seed: Tensor) -> ShrinkingState:
        share = ops.ones_like(problem.radius)
        if self.norm == "linf":
            drawn = backend.uniform(ops.shape(share), backend.fold_seed(seed, 2))
            share = ops.where(problem.variant[:, None] > 0, 0.0, drawn)
        return ShrinkingState(origins, 1 + share * (TRAINING_START_RADIUS[self.norm] - 1))

    def gradient_for(self, problem: Problem, softening: float | Tensor) -> Gradient:
        # One kind for all rows and norms, so that they share a program. 0 softens nothing.
        temperature = SoftenedGates(TRAINING_TEMPERATURE).faded(softening).temperature
        return _SoftenedPassOnly(ops.cast(problem.variant, "float32") * temperature)


def _ball(problem: Problem, state: ShrinkingState, now: Shrinking) -> Tensor:
    return problem.radius * ops.power(state.start_radius, now.exponent)


@backend.fused
def dense_step(
    norm: type[Norm],
    problem: Problem,
    state: ShrinkingState,
    result: GradientResult,
    now: Shrinking,
    seed: Tensor,
) -> ShrinkingState:
    point, ball = state.point, _ball(problem, state, now)
    length, stepper = ball, norm
    if norm is L1:
        # A dense step, of which the projection keeps the pixels that matter.
        length, stepper = ops.maximum(L2.measure(point - problem.images), 0.3 * ops.sqrt(ball)), L2
    moved = point + now.size * length * stepper.direction(result.gradient, point, ball)
    return state._replace(point=norm.project(moved, problem.images, ball))


@backend.fused
def sparse_step(
    norm: type[Norm],
    problem: Problem,
    state: ShrinkingState,
    result: GradientResult,
    now: Shrinking,
    seed: Tensor,
) -> ShrinkingState:
    point, ball = state.point, _ball(problem, state, now)
    changed = row_sum(ops.cast(ops.abs(point - problem.images) > 1e-5, "float32"))
    spread = ops.maximum(ops.maximum(changed / 1.5, ball), 1.0)
    moved = point + now.size * ball * L1.direction(result.gradient, point, spread)
    return state._replace(point=L1.project(moved, problem.images, ball))
