"""What all attacks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras.attacks.starts import StartingImages
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.calling.measuring import measuring
from gbn_keras.calling.wrapped import classifier_of, images_for, opened
from gbn_keras.gradients import Gradient
from gbn_keras.inputs import as_floats, checked_labels
from gbn_keras.threat import NORMS, Norm
from gbn_keras.threat.model import checked_radius

# Told the share of an attack's work that is done.
OnProgress = Callable[[float], None]

_COUNTS = ("steps", "restarts", "batch_size", "queries", "samples", "targets", "searches")
_NOT_SETTINGS = ("norm", "radius", "seed", "batch_size")


class Problem(NamedTuple):
    """A row for each run of an attack on an image."""

    images: Tensor  # (batch, pixels)
    labels: Tensor  # (batch,)
    radius: Tensor  # (batch, 1)
    target: Tensor  # (batch,): the class to reach, or `losses.UNTARGETED`
    variant: Tensor  # (batch,): one of the attack's `variants`, such as a branch
    restart: Tensor  # (batch,): how many restarts came before
    logit_scale: Tensor  # (batch, 1): the standard deviation of the clean logits


class Hints(NamedTuple):
    """What a caller may add to the images. An attack ignores the examples that it cannot use."""

    radii: np.ndarray | None = None  # one for each image, in place of the attack's own
    known: np.ndarray | None = None  # an adversarial example for each image, or the image itself
    starting_images: StartingImages | None = None  # by default, the attacked images


class Outcome(NamedTuple):
    images: np.ndarray
    without_start: int = 0  # examples for which a decision attack found no point to start from
    passes: np.ndarray | None = None  # spent on each example
    is_finished: bool = True


class OutOfTime(Exception):
    """Raised by an `OnProgress`. An attack may catch it, and return what it has as unfinished."""


NO_HINTS = Hints()


def unobserved(share: float) -> None:
    """The `OnProgress` of a caller who does not watch."""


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
    # False for a search that returns its smallest example at any distance.
    is_within_radius: ClassVar[bool] = True
    # Whether it may run beside another attack on the same classifier.
    is_thread_safe: ClassVar[bool] = False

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

    @property
    def access(self) -> str:
        """`"white-box"`, `"gate-aware"`, `"transfer"` or `"black-box"`."""
        return "white-box"

    @property
    def gradient(self) -> Gradient | None:
        """The kind of gradient that it follows, if that can be chosen."""
        return None

    @property
    def gradients(self) -> tuple[Gradient, ...]:
        """All the kinds that it was given, for an attack that takes several in turn."""
        return () if self.gradient is None else (self.gradient,)

    def averaged(self, samples: int) -> Self:
        """The attack for a random model: each of its `gradients` is the mean of `samples`."""
        return self

    def settings(self) -> dict[str, Any]:
        """Its name and the options that change its work on an image, as JSON can hold them."""
        options = {
            field.name: _plain(getattr(self, field.name))
            for field in fields(self)
            if field.repr and field.name not in _NOT_SETTINGS
        }
        return {"attack": type(self).__name__, **options}

    @staticmethod
    def unavailable() -> str | None:
        """What this installation lacks to run the attack, if anything."""
        return None

    def __call__(
        self, classifier: Any, images: Any, labels: Any, *, surrogate: Any = None
    ) -> np.ndarray:
        """For each image, the most misleading one found within the radius and [0, 1], as float32.

        Args:
            classifier: Anything that `gbn.wrap` takes or returns.
            images: Channels-last, float in [0, 1] or uint8.
            labels: Class numbers, or one-hot.
            surrogate: The model whose gradient `gradient="surrogate"` borrows.
        """
        if lack := self.unavailable():
            raise InputError(f"{type(self).__name__} {lack}.")
        if surrogate is not None and self.access != "transfer":
            raise InputError('Only an attack with gradient="surrogate" takes a `surrogate`.')
        model = opened(classifier)
        images = as_floats(images_for(model, images))
        with measuring(model):
            classifier = classifier_of(model, images, self.batch_size, reuse=True)
            if surrogate is not None:
                surrogate = classifier_of(surrogate, images, self.batch_size, reuse=True)
                classifier = classifier.replace(surrogate=surrogate)
            labels = checked_labels(labels, len(images), classifier.num_classes)
            self._require_access(classifier)
            found = self.run(classifier, images.reshape(len(images), -1), labels)
        return found.images.reshape(images.shape)

    def _require_access(self, classifier: Classifier) -> None:
        name = type(self).__name__
        if self.access in ("white-box", "gate-aware") and not classifier.is_differentiable:
            raise InputError(
                f"{name} needs gradients, and the model gives none: {classifier.obstacle}. "
                "Use a black-box attack."
            )
        if self.access == "gate-aware" and not classifier.num_domains:
            raise InputError(f"{name} needs a classifier with gated layers.")

    @abstractmethod
    def run(
        self,
        classifier: Classifier,
        images: np.ndarray,
        labels: np.ndarray,
        on_progress: OnProgress = unobserved,
        hints: Hints = NO_HINTS,
    ) -> Outcome:
        """Attacks checked, flattened images."""

    @abstractmethod
    def cost(self, classifier: Classifier) -> float:
        """Forward passes spent on an example that survives. A gradient counts as two more."""

    def radii(self, hints: Hints, count: int) -> np.ndarray:
        return np.full(count, self.radius) if hints.radii is None else hints.radii


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Gradient):
        own = {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
        return {"name": value.name, **own} if own else value.name
    return getattr(value, "__name__", repr(value)) if callable(value) else value
