"""Which attacks each suite runs, in which order.

A suite lists every stage that any model could need. The planner leaves out those that do not apply
to the model at hand: attacks on gates that it lacks, or around a rounding that it does not do.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gbn_keras import attacks
from gbn_keras.attacks import Attack
from gbn_keras.gradients import (
    Gradient,
    SkipPreprocessing,
    SoftenedActivations,
    SoftenedGates,
    StraightThrough,
    Surrogate,
)

ONE_STEP, SMALLEST_RADIUS = "one-step", "smallest-radius"


@dataclass(frozen=True)
class Stage:
    """One row of a report: attacks that run in turn, each on what the one before has left.

    Attributes:
        name: Only a label. It changes no figure.
        patience: The stage takes the images with the smallest margins first, and ends once this
            share of the survivors has resisted it in a row. By default it attacks them all.
        follows: It runs only if the stage of this name broke something in its norm.
        most_examples: A slow stage attacks only this many images, the first ones.
    """

    name: str
    attacks: tuple[Attack, ...]
    patience: float | None = None
    follows: str | None = None
    most_examples: int | None = None

    @property
    def share(self) -> float:
        """Of the survivors, about how many it attacks."""
        return 0.0 if self.follows else min(1.5 * (self.patience or 1), 1.0)

    @property
    def norm(self) -> str:
        return self.attacks[0].norm

    @property
    def radius(self) -> float:
        return self.attacks[0].radius

    @property
    def access(self) -> str:
        return self.attacks[0].access

    @property
    def is_within_radius(self) -> bool:
        """False for a search that also goes on with broken images."""
        return self.attacks[0].is_within_radius

    @property
    def gradients(self) -> list[Gradient]:
        return [gradient for attack in self.attacks for gradient in attack.gradients]


class Traits(NamedTuple):
    """What the settings of a suite's attacks depend on, besides the norm and the radius."""

    is_colour: bool
    has_gradients: bool
    has_flat_gradient: bool


@dataclass(frozen=True)
class Suite:
    """
    Attributes:
        version: Rises whenever the figures can change. They compare only within one version.
        stages: For one norm and radius.
        is_cascade: Whether a stage skips the images that an earlier one broke in its norm.
        caveat: What a reader of its figures must know.
    """

    version: int
    stages: Callable[[str, float, Traits], list[Stage]]
    is_cascade: bool = True
    caveat: str | None = None


def _stage(name: str, *members: Attack, **options: Any) -> Stage:
    return Stage(name, members, **options)


# AutoAttack.


def _autoattack(norm: str, radius: float, traits: Traits) -> list[Stage]:
    """Its standard version (Croce and Hein, 2020, and 2021 for l1)."""
    is_l1 = norm == "l1"
    return [
        _stage("apgd-ce", attacks.APGD(norm, radius, restarts=5 if is_l1 else 1)),
        _stage("apgd-t", attacks.TargetedAPGD(norm, radius, targets=5 if is_l1 else 9)),
        _stage("fab-t", attacks.FAB(norm, radius)),
        _stage("square", attacks.Square(norm, radius)),
    ]


# `quick` and `standard`: many short runs of shrinking PGD, from unlike starts.

# In radii: the ball from which a run shrinks.
_WIDE = {"l1": 6.0, "l2": 2.5, "linf": 1.5}
# The wrong classes that runs aim at, by the rank of their clean logits.
_ANY, _FIRST_TWO, _LIKELY, _UNLIKELY = (), (0, 1), (0, 1, 2), (3, 4, 5, 6, 7, 8)
# Each applies only to a model that hides its gradient in that way, or that has a surrogate.
_WORKAROUNDS = (StraightThrough(), SkipPreprocessing(), Surrogate())


def _shrinking(
    norm: str, radius: float, name: str, patience: float | None = None, **options: Any
) -> Stage:
    attack = attacks.ShrinkingPGD(norm, radius, **{"ranks": _LIKELY, **options})
    return _stage(name, attack, patience=patience)


def _past_gates(norm: str) -> dict[str, Any]:
    """Through softened gates. In linf, a start away from the image would alert them."""
    if norm == "linf":
        return {"gradient": SoftenedGates(2.2)}
    return {"gradient": SoftenedGates(4.0), "start": "other-class"}


def _workaround(norm: str, radius: float, gradient: Gradient) -> list[Stage]:
    stage, name = functools.partial(_shrinking, norm, radius, gradient=gradient), gradient.name
    return [
        stage(name, ranks=_ANY, steps=50, sparse=True),
        stage(f"{name}-t", start_radius=_WIDE[norm]),
        stage(f"{name}-slow", ranks=_FIRST_TWO, steps=100, step_size=0.15, sparse=True),
    ]


def _further_workaround(norm: str, radius: float, gradient: Gradient) -> list[Stage]:
    stage, name = functools.partial(_shrinking, norm, radius, gradient=gradient), gradient.name
    slow = {"steps": 100, "step_size": 0.3, "sparse": True}
    return [
        stage(f"{name}-other-class", 0.4, start="other-class"),
        stage(f"{name}-unlikely", 0.3, ranks=_UNLIKELY, start_radius=_WIDE[norm]),
        stage(f"{name}-restarts", 0.3, ranks=_ANY, start="noise", restarts=4, **slow),
    ]


def _first_stages(norm: str, radius: float) -> list[Stage]:
    stage, wide = functools.partial(_shrinking, norm, radius), _WIDE[norm]
    half, softened = (1 + wide) / 2, SoftenedActivations
    return [
        stage("shrinking-pgd", ranks=_ANY, start_radius=half, sparse=True),
        # Whatever one step breaks after that shows that the iterative attack is failing.
        stage(ONE_STEP, ranks=_ANY, steps=1),
        *(each for gradient in _WORKAROUNDS for each in _workaround(norm, radius, gradient)),
        stage("shrinking-pgd-t", 0.3, start_radius=half if norm == "l1" else wide, sparse=True),
        stage("softened", gradient=softened(), ranks=_FIRST_TWO, start_radius=wide),
        stage("soft-gates", ranks=_FIRST_TWO, **_past_gates(norm)),
        stage("other-class", 0.2, start="other-class"),
        stage("softened-wide", 0.2, gradient=softened(0.4), start_radius=2 * wide, steps=50),
        stage(
            "softened-noise", 0.15, gradient=softened(), start="noise", start_radius=wide, steps=40
        ),
        stage(
            "soft-gates-more",
            0.15,
            ranks=(0, 1, 2, 3),
            restarts=1 if norm == "linf" else 2,
            start_radius=1.2,
            **_past_gates(norm),
        ),
    ]


def _further_stages(norm: str, radius: float) -> list[Stage]:
    stage, wide = functools.partial(_shrinking, norm, radius), _WIDE[norm]
    softened, gates = SoftenedActivations, SoftenedGates
    from_noise = {"start": "noise", "start_radius": wide}
    other_class, unlikely = {"start": "other-class"}, {"ranks": _UNLIKELY}
    evasions = [attacks.GateEvasion(norm, radius, targets=3)]
    if norm == "linf":
        # No one balance between the gates and the class suits every image.
        evasions.append(attacks.GateEvasion(norm, radius, targets=3, gate_weight=0.25))
    return [
        *(each for kind in _WORKAROUNDS for each in _further_workaround(norm, radius, kind)),
        stage("softened-other-class", 0.4, gradient=softened(), **other_class),
        stage("noise", 0.2, **from_noise),
        stage("soft-gates-wide", 0.3, gradient=gates(4.0), start_radius=wide),
        stage(
            "softened-unlikely", 0.15, gradient=softened(0.3), start_radius=1.5 * wide, **unlikely
        ),
        stage("shrinking-pgd-unlikely", 0.15, start_radius=wide, **unlikely),
        stage("other-class-unlikely", 0.1, **other_class, **unlikely),
        stage(
            "softened-restarts",
            0.15,
            gradient=softened(0.15),
            steps=50,
            restarts=2,
            sparse=True,
            **from_noise,
        ),
        stage(
            "other-class-restarts", 0.1, gradient=softened(0.1), steps=50, restarts=3, **other_class
        ),
        stage(
            "soft-gates-restarts",
            0.1,
            gradient=gates(2.2),
            ranks=_FIRST_TWO,
            start="noise",
            steps=40,
            restarts=3,
        ),
        stage(
            "soft-gates-slow",
            0.1,
            gradient=gates(1.6),
            ranks=_FIRST_TWO,
            steps=100,
            step_size=0.4,
            sparse=True,
        ),
        _stage("gate-evasion", *evasions, patience=0.1),
    ]


def _long_runs(norm: str, radius: float) -> list[Stage]:
    """For the few images whose margins the short runs have all but closed."""
    stage = functools.partial(
        _shrinking, norm, radius, patience=0.05, ranks=_FIRST_TWO, steps=200, sparse=True
    )
    wide = _WIDE[norm]
    exact = stage("shrinking-pgd-long", start_radius=(1 + wide) / 2, step_size=0.5)
    if norm == "linf":
        gates = SoftenedGates(1.6)
        return [exact, stage("soft-gates-long", gradient=gates, start="noise", step_size=0.5)]
    return [
        exact,
        stage("softened-long", gradient=SoftenedActivations(0.1), start="noise", start_radius=wide),
        _stage("fmn", attacks.FMN(norm, radius), patience=0.05),
    ]


def _sparse_restarts(radius: float) -> list[Stage]:
    """In l1 the start matters most, so many runs find what a few long ones miss."""
    stage = functools.partial(
        _shrinking, "l1", radius, patience=0.05, start="other-class", steps=50, sparse=True
    )
    softened, every_rank = SoftenedActivations(0.1), _LIKELY + _UNLIKELY
    return [
        stage("soft-gates-sparse", gradient=SoftenedGates(2.2), restarts=4),
        stage("other-class-sparse", gradient=softened, ranks=every_rank, restarts=2),
    ]


def _apgd(norm: str, radius: float) -> list[Stage]:
    """Nine targets where the margin is small, and then both kinds on every survivor."""
    return [
        _stage("apgd-t-nine", attacks.TargetedAPGD(norm, radius, targets=9), patience=0.1),
        _stage("apgd-ce", attacks.APGD(norm, radius, restarts=3 if norm == "l1" else 1)),
        _stage("apgd-t", attacks.TargetedAPGD(norm, radius, targets=3)),
    ]


def _square(norm: str, radius: float, traits: Traits, alone: int, as_check: int) -> Stage:
    """With its queries where it is all there is, and where it only checks the gradients."""
    if not traits.has_gradients:
        return _stage("square", attacks.Square(norm, radius, queries=alone))
    if traits.has_flat_gradient:
        # The margins that rank the images mean little then.
        return _stage("square", attacks.Square(norm, radius, queries=max(as_check, 500)))
    return _stage("square", attacks.Square(norm, radius, queries=as_check), patience=0.03)


def _quick(norm: str, radius: float, traits: Traits) -> list[Stage]:
    return [*_first_stages(norm, radius), _square(norm, radius, traits, alone=500, as_check=100)]


def _standard(norm: str, radius: float, traits: Traits) -> list[Stage]:
    stages = [
        *_first_stages(norm, radius),
        *_further_stages(norm, radius),
        *_long_runs(norm, radius),
        *(_sparse_restarts(radius) if norm == "l1" else []),
        *_apgd(norm, radius),
        _square(norm, radius, traits, alone=5000, as_check=600),
    ]
    if traits.has_gradients:
        longer = attacks.Square(norm, radius)
        stages.append(_stage("square-long", longer, patience=0.1, follows="square"))
    if norm == "linf":
        # Where gates hide the gradient, a long search with fine squares finds what is left.
        finer = attacks.Square(norm, radius, queries=15_000)
        stages.append(_stage("square-gates", finer, patience=0.3, follows="soft-gates"))
    return stages


# The paper's attacks.


def _papers_pgd(norm: str, radius: float, traits: Traits, restarts: int) -> Stage:
    """Appendix D.1: MNIST's settings for grey images, CIFAR-10's for colour."""
    if traits.is_colour:
        steps, parts = {"l1": (50, 12), "l2": (50, 10), "linf": (40, 10)}[norm]
    else:
        steps, parts = {"l1": (50, 10), "l2": (100, 20), "linf": (50, 30)}[norm]
    pgd = functools.partial(
        attacks.PGD, norm, radius, steps=steps, step_size=radius / parts, early_stop=True
    )
    return _stage("pgd", pgd(restarts=restarts), pgd(random_start=False))


def _pgd(norm: str, radius: float, traits: Traits) -> list[Stage]:
    return [_papers_pgd(norm, radius, traits, restarts=1)]


def _paper(norm: str, radius: float, traits: Traits) -> list[Stage]:
    stages = [_papers_pgd(norm, radius, traits, restarts=5)]
    if norm == "l1":
        stages += [_stage("bba", attacks.BrendelBethge(norm, radius, restarts=5), most_examples=50)]
    elif norm == "l2":
        stages += [
            _stage("cw", attacks.CarliniWagner(norm, radius, restarts=5), most_examples=50),
            _stage("gaussian-noise", attacks.GaussianNoise(norm, radius, restarts=5)),
            _stage("boundary", attacks.Boundary(norm, radius, restarts=5), most_examples=50),
        ]
    else:
        stages += [
            _stage("fgsm", attacks.FGSM(norm, radius)),
            _stage("mi-fgsm", attacks.MIFGSM(norm, radius)),
            _stage("cw", attacks.CarliniWagner(norm, radius, restarts=5), most_examples=50),
            _stage("spsa", attacks.SPSA(norm, radius, restarts=5), most_examples=10),
            _stage("nattack", attacks.NAttack(norm, radius, restarts=5), most_examples=20),
            _stage("autoattack", *(each.attacks[0] for each in _autoattack(norm, radius, traits))),
        ]
    return [
        *stages,
        _stage("forced-branch", attacks.ForcedBranch(norm, radius, steps=50, restarts=5)),
        _stage("gate-fooling", attacks.GateFooling(norm, radius, steps=50, restarts=5)),
    ]


def _paper_in_full(norm: str, radius: float, traits: Traits) -> list[Stage]:
    return [dataclasses.replace(each, most_examples=None) for each in _paper(norm, radius, traits)]


_PUBLISH = "Publish the figures of the standard suite."
_OF_AUTOATTACK = (
    "AutoAttack neither steers gates nor goes around a hidden gradient, so it can overstate "
    "robustness. Publish the figures of the standard suite beside it."
)
_OF_THE_PAPER = (
    "The paper's attacks do not steer gates, and use AutoAttack only in linf, so they overstate "
    f"robustness. {_PUBLISH}"
)

# One for each name in `gbn_core.names.SUITES`.
SUITES: dict[str, Suite] = {
    "none": Suite(2, lambda norm, radius, traits: []),
    "pgd": Suite(2, _pgd, caveat=f"PGD alone overstates robustness, most with gates. {_PUBLISH}"),
    "quick": Suite(3, _quick, caveat=f"The quick suite overstates robustness. {_PUBLISH}"),
    "standard": Suite(6, _standard),
    "autoattack": Suite(1, _autoattack, caveat=_OF_AUTOATTACK),
    "paper": Suite(2, _paper, is_cascade=False, caveat=_OF_THE_PAPER),
    "paper-full": Suite(2, _paper_in_full, is_cascade=False, caveat=_OF_THE_PAPER),
}
