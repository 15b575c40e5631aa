"""The result of an evaluation, as a value."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats

from gbn_core.predictor import describe_guesses
from gbn_keras.certificates.shares import certified_shares
from gbn_keras.choosing.balance import are_unequal
from gbn_keras.evaluation.balance import balance_caveat, balanced_mean
from gbn_keras.evaluation.suites import SMALLEST_RADIUS

FORMAT = 1


def interval(accuracy: float, examples: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval. It covers the choice of images, nothing else."""
    bounds = stats.binomtest(round(accuracy * examples), examples).proportion_ci()
    return float(bounds.low), float(bounds.high)


def written_radius(norm: str, radius: float) -> str:
    """As people write it: 0.3, but 4/255."""
    short, levels = f"{radius:.4g}", round(255 * radius, 2 if norm == "linf" else 0)
    is_in_levels = levels < 255 and math.isclose(levels, 255 * radius, rel_tol=1e-6)
    return f"{levels:g}/255" if is_in_levels and float(short) != radius else short


@dataclass(frozen=True)
class AttackResult:
    """One row of a report.

    Attributes:
        accuracy: In a cascade, what is left after this attack and those before it. In the `paper`
            suite, under this attack alone.
        examples: How many images `accuracy` is about.
        added: Images that it broke and that no earlier attack in its norm had.
        settings: Of each attack that the row stands for.
        attacked: How many images it ran on.
        passes: What it spent, in forward passes. A gradient counts as three.
    """

    norm: str
    name: str
    access: str
    accuracy: float
    examples: int
    added: int
    settings: list[dict[str, Any]]
    attacked: int
    passes: int


@dataclass(frozen=True, eq=False)
class CleanResult:
    """The classes that a model gave a test set's clean images: all, or as many as time allowed."""

    labels: np.ndarray
    predicted: np.ndarray

    @property
    def is_whole(self) -> bool:
        return len(self.predicted) == len(self.labels)

    @property
    def classified_labels(self) -> np.ndarray:
        return self.labels[: len(self.predicted)]

    @property
    def accuracy(self) -> float:
        return float((self.predicted == self.classified_labels).mean())

    @property
    def balanced(self) -> float:
        return balanced_mean(self.predicted == self.classified_labels, self.classified_labels)

    @property
    def caveat(self) -> str:
        return balance_caveat(self.classified_labels, self.labels)

    @property
    def scope(self) -> str:
        part = "all" if self.is_whole else f"only {len(self.predicted)} of the"
        return f"{part} {len(self.labels)} test images"


@dataclass(frozen=True, eq=False, kw_only=True)
class Report:
    """Accuracies are fractions. An image counts only if it is right when clean and under attack.

    Attributes:
        is_correct: For each image, whether it is classified correctly when clean.
        survives: For each norm and image, whether it also survived every attack in that norm.
        adversarial: For each norm, the images as attacked: the checked adversarial example where
            there is one, else the clean image.
        predictions: The classes that the model gave the images: under "clean" and each norm.
        routing: For "clean" and each norm's adversarial examples, each gate's mean branch weights.
        warnings: Reasons to doubt the figures.
        notes: What else a reader should know.
        convention: How the model was called, as the arguments of `gbn.wrap`; "guessed" lists those
            that were found out.
        smallest_radius: For each norm and image, the size of the smallest example found: 0 if the
            image is wrong when clean, and inf if there is none.
        eight_bit: Whether only examples of whole levels counted.
        untried: For each attack that should have run on more images: its norm, its name, the
            number of those images, and what was lacking, "time" or the "gradient".
        unattacked: Images that count as robust in a norm in which time ran out before any attack.
        has_skipped_attacks: Whether an attack of the suite could not run, as for lack of gradients.
        is_cascade: Whether each attack ran only on the images that those before it had left.
        names_one_class: Whether the model gives nearly every image the same class.
        has_useless_gradients: Whether every kind of its gradient is zero or NaN on most images.
        test: From the commands, the whole test set that the attacked images were taken from.
        certified_radius: For a model with a proof: for each norm and image, the radius within which
            no example exists. It is 0 if the image is wrong when clean.
        test_certified: `certified`, for the whole of `test`.
    """

    suite: str
    suite_version: int
    radii: dict[str, float]
    seed: int
    data_digest: str
    attacks: list[AttackResult]
    warnings: list[str]
    notes: list[str]
    labels: np.ndarray = field(repr=False)
    is_correct: np.ndarray = field(repr=False)
    survives: dict[str, np.ndarray] = field(repr=False)
    adversarial: dict[str, np.ndarray] = field(repr=False)
    predictions: dict[str, np.ndarray] = field(repr=False)
    routing: dict[str, list[list[float]]] = field(repr=False)
    convention: dict[str, Any]
    smallest_radius: dict[str, np.ndarray] = field(repr=False)
    eight_bit: bool
    untried: list[dict[str, Any]]
    unattacked: int
    has_skipped_attacks: bool
    is_cascade: bool
    names_one_class: bool
    has_useless_gradients: bool
    test: CleanResult | None = field(repr=False)
    certified_radius: dict[str, np.ndarray] = field(repr=False)
    test_certified: dict[str, float] | None

    @property
    def examples(self) -> int:
        return len(self.labels)

    @property
    def clean(self) -> float:
        return float(self.is_correct.mean())

    @property
    def by_norm(self) -> dict[str, float]:
        """Empty for the suite `none`."""
        return {norm: float(alive.mean()) for norm, alive in self.survives.items()}

    @property
    def union(self) -> float | None:
        """The share that survives all norms at once; None for the suite `none`."""
        return self._union(slice(None))

    @property
    def certified(self) -> dict[str, float] | None:
        """The proven floor under `by_norm` and `union`; None for a model without a proof."""
        return (
            certified_shares(self.certified_radius, self.radii) if self.certified_radius else None
        )

    @property
    def balanced(self) -> dict[str, float | None]:
        """`clean` and `union`, each as the mean over the classes that have images."""
        return {
            "clean": balanced_mean(self.is_correct, self.labels),
            "union": balanced_mean(self._survives_all, self.labels) if self.survives else None,
        }

    @property
    def is_complete(self) -> bool:
        """False if an attack of the suite was left untried, for lack of time or gradients."""
        return not (self.untried or self.has_skipped_attacks)

    @property
    def is_black_box(self) -> bool:
        """Whether it was attacked, but with no help from its own gradients."""
        kinds = {row.access for row in self.attacks if row.name != SMALLEST_RADIUS}
        has_gradients = kinds & {"white-box", "gate-aware"} and not self.has_useless_gradients
        return bool(kinds) and not has_gradients

    @property
    def has_unequal_classes(self) -> bool:
        return are_unequal(self._all_labels)

    @property
    def balance_caveat(self) -> str:
        """Why `balanced` says little, if so."""
        return balance_caveat(self.labels, self._all_labels)

    @property
    def _all_labels(self) -> np.ndarray:
        return self.labels if self.test is None else self.test.labels

    @property
    def _survives_all(self) -> np.ndarray:
        return np.all(list(self.survives.values()), axis=0)

    def _union(self, rows: Any) -> float | None:
        return float(self._survives_all[rows].mean()) if self.survives else None

    def to_dict(self) -> dict[str, Any]:
        """The contents of `report.json`."""

        def bounds(accuracy: float | None, examples: int = self.examples) -> list[float] | None:
            return None if accuracy is None else list(interval(accuracy, examples))

        fewest = self._fully_attacked
        fully_attacked = self._union(slice(fewest)) if fewest else None
        whole = self.test if self.test and self.test.is_whole else None
        return {
            "format": FORMAT,
            "suite": self.suite,
            "suite_version": self.suite_version,
            "data_digest": self.data_digest,
            "seed": self.seed,
            "examples": self.examples,
            "clean": self.clean,
            "clean_interval": bounds(self.clean),
            "union": self.union,
            "union_interval": bounds(self.union),
            "certified": self.certified,
            "test_certified": self.test_certified,
            "balanced": self.balanced,
            "test_examples": len(self.test.labels) if self.test else None,
            "test_clean": whole.accuracy if whole else None,
            "test_balanced_clean": whole.balanced if whole else None,
            "is_complete": self.is_complete,
            "is_black_box": self.is_black_box,
            "names_one_class": self.names_one_class,
            "fully_attacked": {
                "examples": fewest,
                "union": fully_attacked,
                "interval": bounds(fully_attacked, fewest),
            },
            "warnings": self.warnings,
            "notes": self.notes,
            "convention": self.convention,
            "eight_bit": self.eight_bit,
            "untried": self.untried,
            "unattacked": self.unattacked,
            "norms": {
                norm: {
                    "radius": radius,
                    "accuracy": self.by_norm.get(norm),
                    "interval": bounds(self.by_norm.get(norm)),
                    "attacks": {row.name: row.accuracy for row in self.attacks if row.norm == norm},
                }
                for norm, radius in self.radii.items()
            },
            "attacks": [dataclasses.asdict(row) for row in self.attacks],
            "classes": [self._of_class(int(label)) for label in np.unique(self.labels)],
            "routing": self.routing,
        }

    def _of_class(self, label: int) -> dict[str, Any]:
        rows = self.labels == label
        return {
            "label": label,
            "examples": int(rows.sum()),
            "clean": float(self.is_correct[rows].mean()),
            **{norm: float(alive[rows].mean()) for norm, alive in self.survives.items()},
            "union": self._union(rows),
        }

    @property
    def _fully_attacked(self) -> int:
        """How many images, from the first on, got every attack: none, if one was untried."""
        if self.untried:
            return 0
        return min((row.examples for row in self.attacks), default=self.examples)

    def _attack_lines(self) -> list[str]:
        """The rows of the paper's Table 5."""
        rows = [(f"{row.norm} {row.name}", row.accuracy, row.examples) for row in self.attacks]
        if count := self._fully_attacked:
            rows.append(("all attacks", self._union(slice(count)) or 0, count))
        return ["Under each attack alone:"] + [
            f"  {name:<20}{share:7.1%}  on {examples} images" for name, share, examples in rows
        ]

    def _line(self, name: str, share: float, examples: int, balanced: float | None) -> str:
        low, high = interval(share, examples)
        line = f"  {name:<13}{share:7.1%}  ({low:.1%} to {high:.1%})"
        is_shown = balanced is not None and self.has_unequal_classes
        return f"{line:<41} balanced {balanced:6.1%}" if is_shown else line

    def _caveat_lines(self, caveat: str) -> list[str]:
        return [f"  {caveat}"] if caveat and self.has_unequal_classes else []

    def _test_lines(self) -> list[str]:
        if (test := self.test) is None:
            return []
        return [
            f"Clean accuracy on {test.scope} (95% interval):",
            self._line("clean", test.accuracy, len(test.predicted), test.balanced),
            *self._caveat_lines(test.caveat if len(test.predicted) > self.examples else ""),
        ]

    def _certified_lines(self) -> list[str]:
        if self.certified is None:
            return []
        most = {**self.by_norm, "union": self.union} if self.survives else {}
        whole = self.test_certified
        return ["The true accuracy on these images, from certified to not yet broken:"] + [
            f"  {name:<13}{least:7.1%} to {most.get(name, self.clean):.1%}"
            + (f"  ({whole[name]:.1%} of the whole test set is certified)" if whole else "")
            for name, least in self.certified.items()
        ]

    def __str__(self) -> str:
        rows = {"clean": self.clean}
        rows |= {
            f"{norm} {written_radius(norm, self.radii[norm])}": share
            for norm, share in self.by_norm.items()
        }
        if self.union is not None:
            rows["union"] = self.union
        access = ", black-box attacks only" if self.is_black_box else ""
        lines = [
            *self._test_lines(),
            f"Accuracy on {self.examples} images, suite {self.suite}{access} (95% interval):",
            *(self._line(n, rows[n], self.examples, self.balanced.get(n)) for n in rows),
            *self._caveat_lines(self.balance_caveat),
            *self._certified_lines(),
        ]
        if self.has_unequal_classes:
            lines.append("The classes differ in size. A balanced figure is the mean over classes.")
        if not self.is_cascade:
            lines += self._attack_lines()
        lines += [f"Warning: {warning}" for warning in self.warnings]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(filter(None, [*lines, describe_guesses(self.convention)]))
