"""Training against all norms at once, at about two attack gradients an image."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from gbn_core import migrations
from gbn_core.errors import InputError, require_count
from gbn_keras import backend
from gbn_keras.attacks.losses import is_right
from gbn_keras.backend import Tensor
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.random_branch import check_random_share, random_branches
from gbn_keras.methods.step import Step
from gbn_keras.threat import L1, L2, NORMS, Norm, ThreatModel

# Of the attacked images. The l1 and linf balls together nearly cover the l2 ball.
NORM_WEIGHTS = {"l1": 3, "l2": 1, "linf": 3}
# The highest spike over the lowest. One fixed height would be learned by heart.
SPIKE_RANGE = 10
# Several l1 steps together go at most this many times as far as a single one.
LONGEST_L1_PATH = 2.4
# The ball that holds dense l1 steps, in multiples of `reach`.
DENSE_L1_BALL = 2


class Draw(NamedTuple):
    """What is random in one norm's attack."""

    noise: Tensor  # (batch, pixels), uniform in [-1, 1]
    spike: Tensor  # (batch, 1), the height of an l1 step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class Fast(Method):
    """Gives each image one norm, noise in that norm, and one step of the whole radius.

    As in N-FGSM (de Jorge et al., 2022), the result is not projected back onto the ball. One
    gradient serves the whole batch, so `steps`, `step_sizes` and `attack` are not used. One step
    finds too little in l1, so those images take more, for as long as they are classified rightly
    (as in friendly adversarial training, Zhang et al., 2020).

    Such training can collapse: the model learns to foil one step, and falls to several. Validation
    watches for that, and the classifier then ends with its last good weights.

    Args:
        noise: The size of the noise, in radii.
        reach: The length of the step, in radii.
        clean_share: Of the images, which stay clean.
        warmup_share: The radii grow from 0 over this share of training, unless `warmup_epochs`
            is given.
        l1_steps: The most steps in l1. Together they go up to 2.4 times `reach`.
        highest_spike: An l1 step moves each of its pixels by a tenth of this up to all of it.
            A dense step is as long, in l2, as such spikes would be.
        midpoint: Whether the linf step is taken again, along the gradient at its own middle. That
            costs those images a second gradient, and is harder to foil.
        dense_l1: Whether an l1 step follows the whole gradient, and is projected onto a ball of 2
            times `reach` around the noisy image (as in Fast-EG-l1, Jiang et al., 2023). Otherwise
            it moves only the steepest pixels, which a long run learns to foil.
    """

    noise: float = 1.0
    reach: float = 1.0
    clean_share: float = 0.125
    warmup_share: float = 0.2
    l1_steps: int = 3
    highest_spike: float = 1.0
    midpoint: bool = False
    dense_l1: bool = False

    can_collapse = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("l1_steps", self.l1_steps)
        if not 0 < self.highest_spike <= 1:
            raise InputError(f"`highest_spike` must be in (0, 1]; got {self.highest_spike}.")
        if not self.clean_share < 1:
            raise InputError(f"`clean_share` must be below 1; got {self.clean_share}.")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(migrations.ONE_L1_STEP | config)

    def warmup_length(self, epochs: Tensor) -> Tensor:
        return self.warmup_epochs or ops.multiply(epochs, self.warmup_share)

    def examples(self, step: Step) -> dict[str, Examples]:
        domains, draw = self._domains(step), self._draw(step)
        problems = {norm: step.problem(norm) for norm in step.threat.norms}
        clean = problems[step.threat.norms[0]].images

        def each_in_its_norm(points: list[Tensor]) -> Tensor:
            chosen = clean
            for domain, point in enumerate(points, 1):
                chosen = ops.where(ops.equal(domains, domain)[:, None], point, chosen)
            return chosen

        start = each_in_its_norm(
            [
                _noisy(NORMS[norm], clean, self.noise * problem.radius, draw)
                for norm, problem in problems.items()
            ]
        )
        route = self.route(step, domains)
        gradient = step.value_and_grad(start, step.labels, route).gradient
        lengths = {norm: self._length(norm) * each.radius for norm, each in problems.items()}
        points = each_in_its_norm(
            [
                self._moved(norm, start, start, gradient, length, draw.spike)
                for norm, length in lengths.items()
            ]
        )
        if "l1" in lengths and self.l1_steps > 1:
            points = self._further_in_l1(
                step, start, points, domains, route, lengths["l1"], draw.spike
            )
        if "linf" in lengths and self.midpoint:
            points = self._again_in_linf(step, start, points, domains, route, lengths["linf"])
        return {"mixed": Examples(step.as_images(points), domains)}

    def _length(self, norm: str) -> float:
        """In radii: that of one step, or of the ball that holds the dense ones."""
        if norm != "l1":
            return self.reach
        sparse = min(LONGEST_L1_PATH / self.l1_steps, 1)
        return self.reach * (DENSE_L1_BALL if self.dense_l1 else sparse)

    def _moved(
        self,
        norm: str,
        start: Tensor,
        point: Tensor,
        gradient: Tensor,
        length: Tensor,
        spike: Tensor,
    ) -> Tensor:
        if norm == "l1" and self.dense_l1:
            return _densely_stepped(start, point, gradient, length, spike)
        return _stepped(NORMS[norm], point, gradient, length, spike)

    def _further_in_l1(
        self,
        step: Step,
        start: Tensor,
        points: Tensor,
        domains: Tensor,
        route: Tensor | None,
        length: Tensor,
        spike: Tensor,
    ) -> Tensor:
        """The other l1 steps, which spend gradients on that norm's rows alone."""
        rows, is_own = self._rows(step, domains, "l1")
        start, moved, labels, length, spike = (
            ops.take(each, rows, axis=0) for each in (start, points, step.labels, length, spike)
        )
        route = None if route is None else ops.take(route, rows)
        for _ in range(self.l1_steps - 1):
            result = step.value_and_grad(moved, labels, route)
            goes_on = ops.logical_and(is_right(result.logits, labels)[:, None] > 0, is_own)
            further = self._moved("l1", start, moved, result.gradient, length, spike)
            moved = ops.where(goes_on, further, moved)
        return ops.scatter_update(points, rows[:, None], moved)

    def _again_in_linf(
        self,
        step: Step,
        start: Tensor,
        points: Tensor,
        domains: Tensor,
        route: Tensor | None,
        length: Tensor,
    ) -> Tensor:
        rows, is_own = self._rows(step, domains, "linf")
        start, first, labels, length = (
            ops.take(each, rows, axis=0) for each in (start, points, step.labels, length)
        )
        route = None if route is None else ops.take(route, rows)
        gradient = step.value_and_grad((start + first) / 2, labels, route).gradient
        second = ops.clip(start + length * ops.sign(gradient), 0.0, 1.0)
        return ops.scatter_update(points, rows[:, None], ops.where(is_own, second, first))

    def _rows(self, step: Step, domains: Tensor, norm: str) -> tuple[Tensor, Tensor]:
        """A fixed number of rows that hold all of one norm's, and a column of which are its own."""
        domain, count = step.threat.domain(norm), ops.shape(domains)[0]
        percent = math.ceil(100 * self.shares(step.threat)[domain])
        is_other = ops.cast(ops.not_equal(domains, domain), "int32")
        rows = ops.argsort(is_other)[: (count * percent + 99) // 100]
        return rows, ops.take(is_other, rows)[:, None] < 1

    def one_step_examples(self, step: Step) -> list[Tensor]:
        problems, spike = map(step.problem, step.threat.norms), self._draw(step).spike
        flat = ops.reshape(step.images, (-1, step.pixels))
        gradient = step.value_and_grad(flat, step.labels).gradient
        return [
            step.as_images(
                self._moved(norm, each.images, each.images, gradient, each.radius, spike)
            )
            for norm, each in zip(step.threat.norms, problems, strict=True)
        ]

    def route(self, step: Step, domains: Tensor) -> Tensor | None:
        """The branch that each image is attacked through."""
        return None

    def shares(self, threat: ThreatModel) -> np.ndarray:
        """Of the images, in each domain."""
        weights = np.array([NORM_WEIGHTS[norm] for norm in threat.norms])
        return np.array([self.clean_share, *(1 - self.clean_share) * weights / weights.sum()])

    def _domains(self, step: Step) -> Tensor:
        """Evenly spaced draws, so that every batch has nearly the same shares."""
        rows = ops.cumsum(ops.ones_like(step.labels, "float32"))
        places = ops.mod(rows / ops.maximum(step.count, 1.0) + step.uniform(), 1.0)
        ends = np.cumsum(self.shares(step.threat))[:-1].astype("float32")
        return ops.sum(ops.cast(places[:, None] >= ends, "int32"), axis=1)

    def _draw(self, step: Step) -> Draw:
        count, lowest = ops.shape(step.labels)[0], self.highest_spike / SPIKE_RANGE
        return Draw(
            2 * step.uniform((count, step.pixels)) - 1,
            lowest * ops.exp(math.log(SPIKE_RANGE) * step.uniform((count, 1))),
        )


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class FastGBN(Fast):
    """`Fast`, with a branch for each domain.

    An attacker can steer a gate, so an image is attacked and trained through a random branch as
    well as through its own. Statistics and gates follow its own domain.

    Args:
        misrouting: The share of images that take a random branch.
    """

    misrouting: float = 0.75

    normalization = "gbn"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_random_share(self.misrouting)

    def route(self, step: Step, domains: Tensor) -> Tensor:
        is_random, branch = random_branches(step, ops.shape(domains)[0], self.misrouting)
        return ops.where(is_random, branch, domains)

    def mixture(self, step: Step, own: Tensor, gated: Tensor) -> Tensor:
        domains = ops.cast(ops.argmax(own, axis=-1), "int32")
        return ops.one_hot(self.route(step, domains), own.shape[-1], dtype="float32")


@backend.fused
def _noisy(norm: type[Norm], images: Tensor, size: Tensor, draw: Draw) -> Tensor:
    """The images with noise of about `size` in `norm`."""
    pixels, noise = images.shape[1], draw.noise
    if norm.order == 1:
        is_spike = (1 - ops.abs(noise)) * pixels * draw.spike < size
        noise = ops.where(is_spike, ops.sign(noise) * draw.spike, 0.0)
    else:
        noise *= size * (math.sqrt(3 / pixels) if norm.order == 2 else 1)
    return ops.clip(images + noise, 0.0, 1.0)


@backend.fused
def _stepped(
    norm: type[Norm], start: Tensor, gradient: Tensor, length: Tensor, spike: Tensor
) -> Tensor:
    spread = ops.maximum(length / spike, 1.0)
    return ops.clip(start + length * norm.direction(gradient, start, spread), 0.0, 1.0)


@backend.fused
def _densely_stepped(
    center: Tensor, point: Tensor, gradient: Tensor, ball: Tensor, spike: Tensor
) -> Tensor:
    """The step is as long in l2 as the spikes that would fill the ball."""
    moved = point + ops.sqrt(ball * spike) * L2.direction(gradient, point, ball)
    return L1.project(moved, center, ball)
