"""Which attacks each suite runs, in which order."""

from collections.abc import Callable
from dataclasses import dataclass

from gbn_keras import attacks
from gbn_keras.attacks import Attack
from gbn_keras.attacks.victim import Victim

ONE_STEP = "one-step"


@dataclass(frozen=True)
class Stage:
    """One row of a report: attacks that run in turn, each on what the one before left standing.

    Attributes:
        most_examples: A slow stage attacks only this many, the first ones.
        follows: It runs only if the stage of this name broke something in its norm.
    """

    name: str
    attacks: tuple[Attack, ...]
    most_examples: int | None = None
    follows: str | None = None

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
    """

    version: int
    stages: Callable[[str, float, Victim], list[Stage]]
    is_cascade: bool = True
    caveat: str | None = None


def _stage(name: str, *members: Attack, most_examples: int | None = None) -> Stage:
    return Stage(name, members, most_examples)


def _papers_pgd(norm: str, radius: float, victim: Victim, restarts: int) -> Stage:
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


def _pgd(norm: str, radius: float, victim: Victim) -> list[Stage]:
    return [_papers_pgd(norm, radius, victim, restarts=1)]


def _quick(norm: str, radius: float, victim: Victim) -> list[Stage]:
    return [
        _stage("apgd-ce", attacks.APGD(norm, radius, steps=50)),
        _one_step(norm, radius),
        _stage("apgd-t", attacks.TargetedAPGD(norm, radius, steps=30, targets=2)),
        _stage("steering", attacks.Steering(norm, radius, steps=30)),
        _stage("soft-gates", attacks.SoftGates(norm, radius, steps=30)),
        _stage("square", attacks.Square(norm, radius, queries=500)),
    ]


def _standard(norm: str, radius: float, victim: Victim) -> list[Stage]:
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


def _paper(norm: str, radius: float, victim: Victim) -> list[Stage]:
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


_PUBLISH = "Publish the figures of the standard suite."

SUITES: dict[str, Suite] = {
    "none": Suite(1, lambda norm, radius, victim: []),
    "pgd": Suite(1, _pgd, caveat=f"PGD alone overstates robustness, most with gates. {_PUBLISH}"),
    "quick": Suite(1, _quick, caveat=f"The quick suite overstates robustness. {_PUBLISH}"),
    "standard": Suite(4, _standard),
    "paper": Suite(
        1,
        _paper,
        is_cascade=False,
        caveat="The paper's attacks do not steer gates, and use AutoAttack only in linf, so they "
        f"overstate robustness. {_PUBLISH}",
    ),
}
