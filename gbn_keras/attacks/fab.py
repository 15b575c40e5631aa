"""The targeted Fast Adaptive Boundary attack (Croce and Hein, 2020)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Network, Problem, Trial
from gbn_keras.attacks.iterative import IterativeAttack, likeliest_rivals
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.gradients.ascent import ascent
from gbn_keras.threat import Norm
from gbn_keras.threat.solvers import TINY, row_max, row_sum

OVERSHOOT = 1.05
STEP_BACK = 0.9
MOST_PULL_TO_IMAGE = 0.1


@dataclass(frozen=True, kw_only=True)
class FAB(IterativeAttack):
    """Walks along the linearised boundary to a wrong class, towards its point nearest the image.

    Args:
        steps: In one run.
        targets: How many wrong classes to try, at most.
        random_start: Whether the first restart begins at random, as later ones do.
    """

    steps: int = 100
    targets: int = 9
    random_start: bool = False

    @property
    def iterations(self) -> int:
        return self.steps

    @property
    def passes_per_step(self) -> float:
        return 4

    def aims(self, victim: Classifier, logits: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        return likeliest_rivals(logits, labels, self.targets)

    def start(self, network: Network, problem: Problem, seed: Tensor) -> Tensor:
        drawn = self.geometry.sample(problem.images, problem.radius / 2, seed)
        return ops.where(
            problem.restart[:, None] + int(self.random_start) > 0, drawn, problem.images
        )

    def step(
        self, network: Network, problem: Problem, state: Tensor, index: Tensor, seed: Tensor
    ) -> tuple[Tensor, Trial]:
        def lead(point: Tensor) -> tuple[Tensor, tuple[()]]:
            return losses.targeted_margin(network.logits(point), problem.labels, problem.aim), ()

        gradient, target_lead, _ = ascent(lead, state)
        point = _toward_boundary(
            self.geometry, problem.images, state, gradient, target_lead[:, None]
        )
        logits = network.logits(point)
        is_wrong = losses.margin(logits, problem.labels)[:, None] > 0
        closer = problem.images + STEP_BACK * (point - problem.images)
        return ops.where(is_wrong, closer, point), Trial(point, logits)


@backend.fused
def _toward_boundary(
    norm: type[Norm], images: Tensor, point: Tensor, gradient: Tensor, lead: Tensor
) -> Tensor:
    peak = ops.maximum(row_max(ops.abs(gradient)), TINY)
    gradient, lead = gradient / peak, ops.clip(lead / peak, -1e15, 1e15)

    def to_plane(origin: Tensor, lead: Tensor) -> Tensor:
        return norm.shortest_step(-ops.sign(lead) * gradient, origin, ops.abs(lead))

    from_point = to_plane(point, lead)
    from_image = to_plane(images, lead + row_sum(gradient * (images - point)))
    near, far = (ops.maximum(norm.measure(step), 1e-8) for step in (from_point, from_image))
    pull = ops.minimum(near / (near + far), MOST_PULL_TO_IMAGE)
    blend = (1 - pull) * (point + OVERSHOOT * from_point) + pull * (images + OVERSHOOT * from_image)
    return ops.clip(blend, 0.0, 1.0)
