"""What an attack needs to know about a norm."""

from abc import ABC, abstractmethod
from typing import ClassVar

from gbn_keras.backend import Tensor


class Norm(ABC):
    """The geometry of one norm inside the box [0, 1].

    Images are flattened to `(batch, pixels)`, and per-example numbers are `(batch, 1)`.
    """

    order: ClassVar[float]

    @staticmethod
    @abstractmethod
    def measure(change: Tensor) -> Tensor:
        """The length of each row."""

    @staticmethod
    @abstractmethod
    def sample(center: Tensor, radius: Tensor, seed: Tensor) -> Tensor:
        """A random point in the ball and the box, far from the center."""

    @staticmethod
    @abstractmethod
    def direction(gradient: Tensor, point: Tensor, spread: Tensor) -> Tensor:
        """The steepest unit step from `point`. In l1 it moves `spread` pixels."""

    @staticmethod
    @abstractmethod
    def project(point: Tensor, center: Tensor, radius: Tensor) -> Tensor:
        """argmin_z |z - point|_2 over the ball and the box together."""

    @staticmethod
    @abstractmethod
    def best_point(gradient: Tensor, center: Tensor, radius: Tensor) -> Tensor:
        """argmax_z <gradient, z> over the ball and the box together."""

    @staticmethod
    @abstractmethod
    def shortest_step(gradient: Tensor, point: Tensor, gain: Tensor) -> Tensor:
        """argmin_s |s| with <gradient, s> = gain >= 0 and point + s in the box.

        Where the box allows less than `gain`, it is the step that gains most.
        """
