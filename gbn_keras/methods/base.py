"""A training method is its examples and its loss."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import keras

from gbn_core import migrations, names
from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras.attacks import APGD, PGD
from gbn_keras.attacks.ascent import AscentAttack
from gbn_keras.attacks.pgd import LowNoisePGD, PGDFromSphere
from gbn_keras.attacks.shrinking_pgd import MixedShrinkingPGD
from gbn_keras.backend import Tensor
from gbn_keras.methods.memory import Memory
from gbn_keras.methods.schedules import Schedule, check_schedule
from gbn_keras.methods.step import Step
from gbn_keras.threat import NORMS, ThreatModel

DEFAULT_STEPS = 10
_NOT_NEGATIVE = (
    "warmup_epochs", "beta", "bound", "pairing", "clean_weight", "noise", "reach", "clean_share",
    "warmup_share",
)  # fmt: skip


class Examples(NamedTuple):
    """One version of the batch to train on, and the branch of the gated layers that it takes.

    `domain` is one number, or one of the threat's domains for each image.
    """

    images: Tensor
    domain: int | Tensor = 0


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """How to train. A subclass gives `examples`, and `loss` unless it is their plain mean.

    Args:
        robustness: The multiple of the threat's radii to train at. Less than 1 gives up robust
            accuracy for clean accuracy. `step_sizes` follow it, and validation does not.
        steps: Of each training attack: one number, or one for each norm.
        step_sizes: PGD's, for each norm. By default `2.5 * radius / steps`. APGD sets its own.
        attack: `"pgd"`; `"apgd"`; `"hardened"`, the attacks of `HardenedGBN`; or
            `"shrinking-pgd"`, the suites' main attack, which starts at the image and sets its own
            step sizes.
        random_start: Whether attacks start at a random point; a fraction starts that near.
        sphere_start: Whether PGD in l2 starts on the sphere, whatever `random_start` says.
        early_stop: Whether PGD stops moving an example once it is misclassified.
        warmup_epochs: The radii grow from 0 over this many epochs.
        schedule: Scales the optimizer's learning rate: `"constant"`, `"one-cycle"`, `"cosine"`,
            `"thirds"` (a tenth after each third) or `"plateau"` (a tenth whenever clean validation
            accuracy stalls); or `(epoch, factor)` points that straight lines join.
        patience: The stalled epochs after which `"plateau"` drops the rate.
        averaging: If above 0, the decay of a moving average of the weights. The average is what
            is validated and what the classifier ends with.
        keep_best: Whether the classifier ends as it was at its best validation union accuracy.
        balance: Whether unequal classes are drawn equally often, and the rarer ones must lead by a
            margin. It needs the labels as an array.
        tied_share: For this first share of training, the branches of gated layers are one. With
            1, a method for plain BN can train any gated classifier.
    """

    robustness: float = 1.0
    steps: int | Mapping[str, int] = DEFAULT_STEPS
    step_sizes: Mapping[str, float] | None = None
    attack: str = "pgd"
    random_start: bool | float = True
    sphere_start: bool = False
    early_stop: bool = False
    warmup_epochs: float = 0.0
    schedule: Schedule = "constant"
    patience: int = 5
    averaging: float = 0.0
    keep_best: bool = False
    balance: bool = False
    tied_share: float = 0.0

    # What the classifier's normalization layers must be: "bn" (anything ungated), "gbn" or "mn".
    normalization: ClassVar[str] = "bn"
    # Whether validation compares `one_step_examples` with an iterative attack.
    can_collapse: ClassVar[bool] = False
    # Whether the validation loss includes the attacked images.
    is_adversarial: ClassVar[bool] = True
    # Whether validation attacks the images at all.
    attacks_in_validation: ClassVar[bool] = True
    # Whether it trains for a proof. Validation then asks `is_certified`.
    certifies: ClassVar[bool] = False
    # One line that is shown before training.
    caveat: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        require_choice("attack", self.attack, names.TRAINING_ATTACKS)
        self._check_robustness()
        check_schedule(self.schedule)
        require_count("patience", self.patience)
        for table in (self.steps, self.step_sizes):
            for norm in table if isinstance(table, Mapping) else ():
                require_choice("A norm", norm, NORMS)
        if self.step_sizes is not None and not isinstance(self.step_sizes, Mapping):
            raise InputError('`step_sizes` must name its norms, as in {"linf": 0.01}.')
        for norm in NORMS:
            self.training_attack(norm)
        if self.attack != "pgd" and self.early_stop:
            raise InputError("`early_stop` is an option of PGD. Leave it out with another attack.")
        if not 0 <= self.averaging < 1:
            raise InputError(f"`averaging` is a decay from 0 up to 1; got {self.averaging}.")
        if not 0 <= self.tied_share <= 1:
            raise InputError(f"`tied_share` is a share from 0 to 1; got {self.tied_share}.")
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name in _NOT_NEGATIVE and not value >= 0:
                raise InputError(f"`{field.name}` cannot be negative; got {value}.")

    def _check_robustness(self) -> None:
        given = self.robustness
        if isinstance(given, bool) or not isinstance(given, Real) or not 0 < given < math.inf:
            raise InputError(f"`robustness` must be a number above 0; got {given!r}.")
        if given != 1 and not (self.is_adversarial or self.certifies):
            raise InputError(f"{type(self).__name__} trains at no radius. Leave out `robustness`.")

    @abstractmethod
    def examples(self, step: Step) -> dict[str, Examples]:
        """The batches to train on, by name. They pass through the classifier together.

        Accuracy is shown for "clean" and for each norm's name; other names count as "adversarial".
        With no batches, `loss` does all the work, and no accuracy is shown.
        """

    def loss(self, step: Step, logits: dict[str, Tensor]) -> Tensor:
        """Each example's loss, from the training-mode logits of each batch."""
        return sum(step.loss(batch) for batch in logits.values()) / len(logits)

    def mixture(self, step: Step, own: Tensor, gated: Tensor) -> Tensor:
        """The branch weights that a gated layer trains with, from two `(examples, domains)`.

        Args:
            own: Each example's domain, one-hot. The batch moments always follow it.
            gated: The probabilities that the layer's gate gives.
        """
        return own

    def gate_loss(self, domains: Tensor, logits: Tensor) -> Tensor:
        """Each example's loss at one gate."""
        return keras.ops.sparse_categorical_crossentropy(domains, logits, from_logits=True)

    def one_step_examples(self, step: Step) -> list[Tensor]:
        """For a method that can collapse: the batch under its one-step attacks."""
        return []

    def warmup_length(self, epochs: Tensor) -> Tensor:
        """Over how many of a run's `epochs` the radii grow."""
        return self.warmup_epochs

    def num_domains(self, threat: ThreatModel) -> int:
        """The branches that the classifier's gated layers must have."""
        return threat.num_domains if self.normalization == "gbn" else 1

    def check(self, threat: ThreatModel) -> None:
        """Raises if the method cannot train against `threat`."""
        return

    def make_memory(self, classifier: keras.Model) -> Memory:
        return Memory()

    def steps_in(self, norm: str) -> int:
        steps = (
            self.steps.get(norm, DEFAULT_STEPS) if isinstance(self.steps, Mapping) else self.steps
        )
        require_count("steps", steps)
        return steps

    def training_attack(self, norm: str) -> AscentAttack:
        """The attack's settings. Its radius comes with each step."""
        if self.attack == "hardened":
            return self._hardened_attack(norm)
        if self.attack == "shrinking-pgd":
            return MixedShrinkingPGD(norm, 0, steps=self.steps_in(norm))
        if self.attack == "apgd":
            start = False if norm == "l1" and self.random_start is True else self.random_start
            return APGD(norm, 0, steps=self.steps_in(norm), random_start=start, shrink=False)
        return self._pgd(PGDFromSphere if self.sphere_start and norm == "l2" else PGD, norm)

    def _hardened_attack(self, norm: str) -> AscentAttack:
        if norm == "linf":
            return self._pgd(LowNoisePGD, norm)
        steps = self.steps_in(norm)
        return APGD(norm, 0, steps=steps, random_start=self.random_start, shrink=norm == "l1")

    def _pgd(self, kind: type[PGD], norm: str) -> PGD:
        step_size = (self.step_sizes or {}).get(norm)
        return kind(
            norm,
            0,
            steps=self.steps_in(norm),
            step_size=step_size and self.robustness * step_size,
            random_start=self.random_start,
            early_stop=self.early_stop,
        )

    def get_config(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return keras.saving.serialize_keras_object(values)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**migrations.with_current_values(keras.saving.deserialize_keras_object(config)))
