"""What all attacks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier, victim_of
from gbn_keras.calling.measuring import measuring
from gbn_keras.calling.wrapped import as_classifier, images_for
from gbn_keras.inputs import as_floats, checked_labels
from gbn_keras.threat import NORMS, Norm
from gbn_keras.threat.model import checked_radius

# Told the share of an attack's work that is done.
OnProgress = Callable[[float], None]

_COUNTS = ("steps", "restarts", "batch_size", "queries", "samples", "targets", "searches")


class Network(Protocol):
    """The part of a victim that an attack's compiled steps use."""

    @property
    def image_shape(self) -> tuple[int, ...]: ...

    def logits(self, images: Tensor) -> Tensor: ...

    def climb(
        self, attack: Any, problem: "Problem", point: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient of the attack's `objective`, its value, and the logits."""


class Problem(NamedTuple):
    images: Tensor  # (batch, pixels)
    labels: Tensor  # (batch,)
    radius: Tensor  # (batch, 1)
    aim: Tensor  # (batch,): this run's target class or branch, for attacks that have one
    restart: Tensor  # (batch,): how many restarts came before
    logit_scale: Tensor  # (batch, 1): the standard deviation of the clean logits


class Trial(NamedTuple):
    """A point that an attack tried, and the real model's logits for it."""

    point: Tensor
    logits: Tensor


class Outcome(NamedTuple):
    images: np.ndarray
    without_start: int = 0  # examples for which a decision attack found no point to start from
    passes: np.ndarray | None = None  # spent on each example
    is_finished: bool = True


class OutOfTime(Exception):
    """Raised by an `OnProgress`. An attack may catch it, and return what it has as unfinished."""


@dataclass(frozen=True)
class Attack(ABC):
    """An attack within `radius` in `norm` (`"l1"`, `"l2"` or `"linf"`).

    Args:
        restarts: Independent runs.
        early_stop: Whether to stop spending on an example once it is misclassified.
        seed: The same seed and input give the same output.
        batch_size: The most images that the model is given at once.
    """

    norm: str
    radius: float
    _: KW_ONLY
    restarts: int = 1
    early_stop: bool = True
    seed: int = 0
    batch_size: int = 128

    norms: ClassVar[tuple[str, ...]] = tuple(NORMS)
    access: ClassVar[str] = "white-box"  # or "black-box", or "gate-aware"

    def __post_init__(self) -> None:
        require_choice(f"{type(self).__name__}'s norm", self.norm, self.norms)
        object.__setattr__(self, "radius", checked_radius(self.norm, self.radius))
        require_count("seed", self.seed, minimum=0)
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in _COUNTS:
                require_count(field.name, value)
            elif field.name == "step_size" and value is not None and not value > 0:
                raise InputError(f"`step_size` must be positive; got {value!r}.")

    @property
    def geometry(self) -> type[Norm]:
        return NORMS[self.norm]

    @staticmethod
    def unavailable() -> str | None:
        """What this installation lacks to run the attack, if anything."""
        return None

    def __call__(self, classifier: Any, images: Any, labels: Any) -> np.ndarray:
        """For each image, the most misleading one found within the radius and [0, 1], as float32.

        Args:
            classifier: Anything that `gbn.wrap` takes or returns.
            images: Channels-last, float in [0, 1] or uint8.
            labels: Class numbers, or one-hot.
        """
        if lack := self.unavailable():
            raise InputError(f"{type(self).__name__} {lack}.")
        classifier = as_classifier(classifier)
        images = as_floats(images_for(classifier, images))
        with measuring(classifier):
            victim = victim_of(classifier, images.shape[1:], self.batch_size)
            victim.confirm_copy(images)
            labels = checked_labels(labels, len(images), victim.num_classes)
            if self.access != "black-box" and not victim.is_differentiable:
                raise InputError(
                    f"{type(self).__name__} needs gradients, and the model gives none: "
                    f"{victim.attacked.obstacle}. Use a black-box attack."
                )
            if self.access == "gate-aware" and not victim.num_domains:
                raise InputError(f"{type(self).__name__} needs a classifier with gated layers.")
            found = self.run(victim, images.reshape(len(images), -1), labels, lambda share: None)
        return found.images.reshape(images.shape)

    @abstractmethod
    def run(
        self, victim: Classifier, images: np.ndarray, labels: np.ndarray, on_progress: OnProgress
    ) -> Outcome:
        """Attacks checked, flattened images."""

    @abstractmethod
    def cost(self, victim: Classifier) -> float:
        """Forward passes spent on an example that survives. A gradient counts as two more."""
