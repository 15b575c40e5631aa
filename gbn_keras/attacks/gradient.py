"""Attacks that climb a loss, and so can also make training examples."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from gbn_keras.attacks import losses
from gbn_keras.attacks.base import Network, Problem
from gbn_keras.attacks.iterative import IterativeAttack
from gbn_keras.backend import Tensor


@dataclass(frozen=True, kw_only=True)
class GradientAttack(IterativeAttack):
    """An attack that follows the gradient of `objective`.

    Args:
        steps: Gradient steps in one run.
        random_start: Whether a run starts at a random point of the ball, or at the image.
            A fraction starts within that share of the radius.
        loss: From logits and labels to the per-example loss to raise. By default cross-entropy.
    """

    steps: int = 100
    random_start: bool | float = True
    loss: Callable[[Tensor, Tensor], Tensor] = losses.log_odds

    def objective(self, network: Network, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        """The loss to raise, and the real model's logits."""
        logits = network.logits(point)
        return self.loss(logits, problem.labels), logits

    @abstractmethod
    def maximize(self, network: Network, problem: Problem, seed: Tensor) -> Tensor:
        """One whole run inside the caller's graph. It returns the point to train on."""
