"""A training attack with the shape of the suites' `Homing`, whole inside the compiled step."""

import math
from dataclasses import dataclass

from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import homing, losses
from gbn_keras.attacks.base import Network, Problem
from gbn_keras.attacks.gate_aware import softening
from gbn_keras.attacks.guides import UNTARGETED, aimed_loss
from gbn_keras.attacks.pgd import PGD
from gbn_keras.backend import Tensor
from gbn_keras.layers.routing import routing

WIDENING = {"l1": 3.5, "l2": 2.0, "linf": 1.25}  # the first ball, in radii
UNTARGETED_SHARE, TOP_RIVAL_SHARE = 0.4, 0.35  # The rest aim at the second rival.
SOFTENED_SHARE, HOTTEST = 0.6, 2.2  # in linf


@dataclass(frozen=True, kw_only=True)
class HomingPGD(PGD):
    """From the image, with ever shorter steps, in a ball that shrinks to the real one.

    Each image draws one of the runs that a suite would try in turn: an aim, and in linf either
    a wider ball or softened gates.
    """

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        # All norms share one program, so the temperature comes with the problem. 0 is none.
        heat = problem.logit_scale

        def divisor(gate: Tensor) -> Tensor:
            return ops.where(heat > 0, softening(heat[:, 0])(gate), 1.0)

        with routing(temperature=divisor):
            logits = network.logits(point)
        return aimed_loss(logits, problem.labels, problem.aim), logits

    def maximize(self, network: Network, problem: Problem, seed: Tensor) -> Tensor:
        shape = ops.shape(problem.radius)
        draws = [backend.uniform(shape, backend.fold_seed(seed, each)) for each in range(3)]
        problem = problem._replace(aim=_aims(network, problem, draws[0][:, 0]))
        softened, widening = ops.zeros(shape), WIDENING[self.norm]
        if self.norm == "linf":
            softened = ops.cast(draws[1] < SOFTENED_SHARE, "float32")
            widening = 1 + (1 - softened) * draws[2] * (widening - 1)
        move = homing.sparse_step if self.norm == "l1" else homing.dense_step

        def step(loop: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            index, point = loop
            done = ops.cast(index, "float32") / self.steps
            decay = (1 + ops.cos(math.pi * done)) / 2
            heated = problem._replace(logit_scale=softened * (1 + (HOTTEST - 1) * decay))
            gradient = network.climb(self, heated, point)[0]
            excess = ops.relu(1 - (done + 1 / self.steps) / homing.LANDING)
            reach = problem.radius * ops.power(widening, excess)
            size = homing.FIRST_STEP[self.norm] * (decay + homing.LAST_STEP) * ops.ones(shape)
            return index + 1, move(self.geometry, problem.images, point, gradient, reach, size)

        return backend.while_loop(lambda loop: loop[0] < self.steps, step, (0, problem.images))[1]


def _aims(network: Network, problem: Problem, draw: Tensor) -> Tensor:
    logits = network.logits(problem.images)
    rivals = losses.top_rivals(logits, problem.labels, min(2, logits.shape[1] - 1))
    rival = ops.where(draw < UNTARGETED_SHARE + TOP_RIVAL_SHARE, rivals[:, 0], rivals[:, -1])
    return ops.where(draw < UNTARGETED_SHARE, UNTARGETED, rival)
