"""Which attacks each suite runs, in which order."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gbn_keras import attacks
from gbn_keras.attacks import Attack
from gbn_keras.attacks.gradient import as_gradient
from gbn_keras.calling.classifier import Classifier
from gbn_keras.gradients import Gradient, SoftenedActivations, SoftenedGates

ONE_STEP = "one-step"


@dataclass(frozen=True)
class Stage:
    """One row of a report: attacks that run in turn, each on what the one before left standing.

    Attributes:
        most_examples: A slow stage attacks only this many, the first ones.
        follows: It runs only if the stage of this name broke something in its norm.
        patience: It takes the images nearest to falling first, and ends once this share of those
            standing have resisted it in a row. By default it meets them all.
        is_within_radius: False for a search that also goes on with broken images.
    """

    name: str
    attacks: tuple[Attack, ...]
    most_examples: int | None = None
    follows: str | None = None
    patience: float | None = None
    is_within_radius: bool = True

    @property
    def share(self) -> float:
        """Of the images standing, about how many it meets."""
        return 0.0 if self.follows else min(1.5 * (self.patience or 1), 1.0)

    @property
    def norm(self) -> str:
        return self.attacks[0].norm

    @property
    def access(self) -> str:
        return self.attacks[0].access


@dataclass(frozen=True)
class Suite:
    """A version, and the stages for one norm and radius.

    Attributes:
        version: Rises whenever the attacks change. Figures compare only within one version.
        is_cascade: Whether a stage skips the examples that an earlier one broke in its norm.
        caveat: What a reader of its figures must know.
        is_adaptive: Whether it ranks the images, answers hidden gradients and randomness, and
            makes its examples smaller.
    """

    version: int
    stages: Callable[[str, float, Classifier], list[Stage]]
    is_cascade: bool = True
    caveat: str | None = None
    is_adaptive: bool = False


def _stage(name: str, *members: Attack, most_examples: int | None = None) -> Stage:
    return Stage(name, members, most_examples)


def _papers_pgd(norm: str, radius: float, victim: Classifier, restarts: int) -> Stage:
    """Appendix D.1: MNIST's settings for grey images, CIFAR-10's for colour."""
    if victim.image_shape[-1] == 3:
        steps, parts = {"l1": (50, 12), "l2": (50, 10), "linf": (40, 10)}[norm]
    else:
        steps, parts = {"l1": (50, 10), "l2": (100, 20), "linf": (50, 30)}[norm]
    options = {"steps": steps, "step_size": radius / parts, "early_stop": True}
    from_image = attacks.PGD(norm, radius, random_start=False, **options)  # type: ignore[arg-type]
    from_noise = attacks.PGD(norm, radius, restarts=restarts, **options)  # type: ignore[arg-type]
    return _stage("pgd", from_noise, from_image)


def autoattack(norm: str, radius: float) -> list[Stage]:
    is_l1 = norm == "l1"
    return [
        _stage("apgd-ce", attacks.APGD(norm, radius, restarts=5 if is_l1 else 1)),
        _stage("apgd-t", attacks.TargetedAPGD(norm, radius, targets=5 if is_l1 else 9)),
        _stage("fab-t", attacks.FAB(norm, radius)),
        _stage("square", attacks.Square(norm, radius)),
    ]


def _one_step(norm: str, radius: float) -> Stage:
    """It follows the first iterative attack, so that anything it breaks shows that one failing."""
    return _stage(ONE_STEP, attacks.PGD(norm, radius, steps=1, random_start=False, early_stop=True))


def _pgd(norm: str, radius: float, victim: Classifier) -> list[Stage]:
    return [_papers_pgd(norm, radius, victim, restarts=1)]


# In radii: the ball from which a run shrinks.
_WIDE = {"l1": 6.0, "l2": 2.5, "linf": 1.5}
_LIKELY, _UNLIKELY = (0, 1, 2), (3, 4, 5, 6, 7, 8)


def kind_of(guide: str, softness: float = 0.25) -> Gradient:
    kinds = {
        "model": "exact",
        "smoothed": SoftenedActivations(softness),
        "soft-gates": SoftenedGates(1 + 6 * softness),
        "past-front": "skip-preprocessing",
    }
    return as_gradient(kinds.get(guide, guide))


def _homing(norm: str, radius: float) -> Callable[..., Stage]:
    def stage(name: str, patience: float | None = None, **options: Any) -> Stage:
        gradient = kind_of(options.pop("guide", "model"), options.pop("softness", 0.25))
        given = {"ranks": _LIKELY, "gradient": gradient, **options}
        return Stage(name, (attacks.ShrinkingPGD(norm, radius, **given),), patience=patience)

    return stage


def _quiet(norm: str) -> dict[str, Any]:
    """Through softened gates. In linf, a start away from the image would alert them."""
    start = {"softness": 0.2} if norm == "linf" else {"softness": 0.5, "start": "other-class"}
    return {"guide": "soft-gates", **start}


def _first_stages(norm: str, radius: float) -> list[Stage]:
    stage, wide = _homing(norm, radius), _WIDE[norm]
    half, smoothed = (1 + wide) / 2, functools.partial(stage, guide="smoothed")
    return [
        stage("homing", ranks=(), start_radius=half, sparse=True),
        stage(ONE_STEP, ranks=(), steps=1),
        stage("homing-t", 0.3, start_radius=half if norm == "l1" else wide, sparse=True),
        smoothed("smoothed", ranks=(0, 1), start_radius=wide),
        stage("soft-gates", ranks=(0, 1), **_quiet(norm)),
        stage("other-class", 0.2, start="other-class"),
        smoothed("smoothed-wide", 0.2, start_radius=2 * wide, softness=0.4, steps=50),
        smoothed("smoothed-noise", 0.15, start="noise", start_radius=wide, steps=40),
        stage(
            "soft-gates-more",
            0.15,
            ranks=(0, 1, 2, 3),
            restarts=1 + (norm != "linf"),
            **_quiet(norm) | {"start_radius": 1.2},
        ),
    ]


def _square(norm: str, radius: float, victim: Classifier, alone: int, as_check: int) -> Stage:
    """Its queries, where it is all there is, and where it only checks the gradients."""
    if not victim.is_differentiable:
        return _stage("square", attacks.Square(norm, radius, queries=alone))
    return Stage("square", (attacks.Square(norm, radius, queries=as_check),), patience=0.03)


def _quick(norm: str, radius: float, victim: Classifier) -> list[Stage]:
    return [*_first_stages(norm, radius), _square(norm, radius, victim, 500, 100)]


def _standard(norm: str, radius: float, victim: Classifier) -> list[Stage]:
    stage, wide = _homing(norm, radius), _WIDE[norm]
    smoothed, soft = (functools.partial(stage, guide=guide) for guide in ("smoothed", "soft-gates"))

    def nearest(name: str, patience: float, *members: Attack, follows: str | None = None) -> Stage:
        return Stage(name, members, follows=follows, patience=patience)

    evasion = functools.partial(attacks.GateEvasion, norm, radius, targets=3)
    longer = nearest("square-long", 0.1, attacks.Square(norm, radius), follows="square")
    return [
        *_first_stages(norm, radius),
        smoothed("smoothed-other-class", 0.4, start="other-class"),
        stage("noise", 0.2, start="noise", start_radius=wide),
        soft("soft-gates-wide", 0.3, start_radius=wide, softness=0.5),
        smoothed("smoothed-unlikely", 0.15, ranks=_UNLIKELY, start_radius=1.5 * wide, softness=0.3),
        stage("homing-unlikely", 0.15, ranks=_UNLIKELY, start_radius=wide),
        stage("soft-gates-unlikely", 0.15, ranks=_UNLIKELY[1:], **_quiet(norm)),
        stage("other-class-unlikely", 0.1, ranks=_UNLIKELY, start="other-class"),
        smoothed(
            "smoothed-restarts",
            0.15,
            start="noise",
            start_radius=wide,
            softness=0.15,
            steps=50,
            restarts=2,
            sparse=True,
        ),
        smoothed(
            "other-class-restarts", 0.1, start="other-class", softness=0.1, steps=50, restarts=3
        ),
        soft(
            "soft-gates-restarts",
            0.1,
            ranks=(0, 1),
            start="noise",
            softness=0.2,
            steps=40,
            restarts=3,
        ),
        soft(
            "soft-gates-slow",
            0.1,
            ranks=(0, 1),
            softness=0.1,
            steps=100,
            step_size=0.4,
            sparse=True,
        ),
        nearest("apgd-ce", 0.15, attacks.APGD(norm, radius, restarts=3 if norm == "l1" else 1)),
        nearest("apgd-t", 0.05, attacks.TargetedAPGD(norm, radius, targets=3)),
        nearest("steering", 0.05, attacks.Steering(norm, radius, steps=30)),
        nearest("gate-evasion", 0.1, evasion(), *[evasion(gate_weight=0.25)] * (norm == "linf")),
        nearest("fab-t", 0.03, attacks.FAB(norm, radius, steps=40, targets=3)),
        _square(norm, radius, victim, 5000, 600),
        *[longer] * victim.is_differentiable,
    ]


def detour_stages(norm: str, radius: float, guide: str, is_thorough: bool) -> list[Stage]:
    """The attacks through a guide that goes around what hides a model's gradient."""
    stage, wide = _homing(norm, radius), _WIDE[norm]
    stages = [
        stage(guide, ranks=(), guide=guide, steps=50, sparse=True),
        stage(f"{guide}-t", guide=guide, start_radius=wide),
        stage(f"{guide}-slow", ranks=(0, 1), guide=guide, steps=100, step_size=0.15, sparse=True),
    ]
    more = [
        stage(f"{guide}-other-class", 0.4, guide=guide, start="other-class"),
        stage(f"{guide}-unlikely", 0.3, ranks=_UNLIKELY, guide=guide, start_radius=wide),
        stage(
            f"{guide}-restarts",
            0.3,
            ranks=(),
            guide=guide,
            start="noise",
            steps=100,
            step_size=0.3,
            restarts=4,
            sparse=True,
        ),
    ]
    return stages + more * is_thorough


def _standard_4(norm: str, radius: float, victim: Classifier) -> list[Stage]:
    first, *rest = autoattack(norm, radius)
    rest += [
        _stage("soft-gates", attacks.SoftGates(norm, radius)),
        _stage("gate-fooling", attacks.GateFooling(norm, radius, steps=30)),
        _stage("forced-branch", attacks.ForcedBranch(norm, radius, steps=30)),
        _stage("steering", attacks.Steering(norm, radius, restarts=2 if norm == "l1" else 1)),
        _stage("steering-mixture", attacks.Steering(norm, radius, forced=False, gate_weight=4.0)),
    ]
    if norm == "l1":
        # In l1 the start matters most: many short runs find what a few long ones miss.
        rest.append(_stage("apgd-restarts", attacks.APGD(norm, radius, steps=50, restarts=10)))
    rest.sort(key=lambda stage: sum(attack.cost(victim) for attack in stage.attacks))
    if norm != "linf":
        # Where FAB finds what APGD missed, the loss is rough, and more starts find more.
        again = attacks.FAB(norm, radius, random_start=True, restarts=2)
        rest.append(Stage("fab-restarts", (again,), follows="fab-t"))
    # All before these is exactly version 1.
    rest += [
        _stage("gate-evasion", attacks.GateEvasion(norm, radius)),
        _stage("soft-gates-t", attacks.TargetedSoftGates(norm, radius)),
    ]
    if norm == "linf":
        # No one balance between the gates and the class suits every image.
        light = attacks.GateEvasion(norm, radius, gate_weight=0.25, targets=4)
        heavy = attacks.GateEvasion(norm, radius, gate_weight=3.0, targets=4, steps=100)
        rest.append(_stage("gate-evasion-weights", light, heavy))
    if norm == "linf" and victim.num_domains > 1:
        # Where a search beats the gates' gradients, a longer one, with finer squares, finds more.
        longer = attacks.Square(norm, radius, queries=15_000)
        rest.append(Stage("square-long", (longer,), follows="square"))
    # All before this is exactly version 2. In l2 a second start finds more.
    rest.append(_stage("fmn", attacks.FMN(norm, radius, restarts=2 if norm == "l2" else 1)))
    if norm != "linf":  # All before this is exactly version 3.
        rest.append(_stage("soft-gates-fmn", attacks.SoftGatesFMN(norm, radius)))
    return [first, _one_step(norm, radius), *rest]


def _paper(norm: str, radius: float, victim: Classifier) -> list[Stage]:
    stages = [_papers_pgd(norm, radius, victim, restarts=5)]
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
            _stage("autoattack", *(stage.attacks[0] for stage in autoattack(norm, radius))),
        ]
    return [
        *stages,
        _stage("forced-branch", attacks.ForcedBranch(norm, radius, steps=50, restarts=5)),
        _stage("gate-fooling", attacks.GateFooling(norm, radius, steps=50, restarts=5)),
    ]


def _paper_in_full(norm: str, radius: float, victim: Classifier) -> list[Stage]:
    return [dataclasses.replace(each, most_examples=None) for each in _paper(norm, radius, victim)]


_PUBLISH = "Publish the figures of the standard suite."
_OF_THE_PAPER = (
    "The paper's attacks do not steer gates, and use AutoAttack only in linf, so they overstate "
    f"robustness. {_PUBLISH}"
)

SUITES: dict[str, Suite] = {
    "none": Suite(1, lambda norm, radius, victim: []),
    "pgd": Suite(1, _pgd, caveat=f"PGD alone overstates robustness, most with gates. {_PUBLISH}"),
    "quick": Suite(
        2, _quick, caveat=f"The quick suite overstates robustness. {_PUBLISH}", is_adaptive=True
    ),
    "standard": Suite(5, _standard, is_adaptive=True),
    "standard-4": Suite(4, _standard_4),
    "paper": Suite(1, _paper, is_cascade=False, caveat=_OF_THE_PAPER),
    "paper-full": Suite(1, _paper_in_full, is_cascade=False, caveat=_OF_THE_PAPER),
}
