"""Attacks. Each is `Attack(norm, radius, **options)`, called on `(classifier, images, labels)`."""

from gbn_keras.attacks.apgd import APGD, TargetedAPGD
from gbn_keras.attacks.base import Attack
from gbn_keras.attacks.boundary import Boundary
from gbn_keras.attacks.brendel_bethge import BrendelBethge
from gbn_keras.attacks.carlini_wagner import CarliniWagner
from gbn_keras.attacks.fab import FAB
from gbn_keras.attacks.fast_gradient import FGSM, MIFGSM
from gbn_keras.attacks.fmn import FMN
from gbn_keras.attacks.gate_aware import (
    ForcedBranch,
    GateEvasion,
    GateFooling,
    SoftGates,
    SoftGatesFMN,
    Steering,
    TargetedSoftGates,
)
from gbn_keras.attacks.gaussian_noise import GaussianNoise
from gbn_keras.attacks.nattack import NAttack
from gbn_keras.attacks.pgd import PGD
from gbn_keras.attacks.shrinking_pgd import ShrinkingPGD
from gbn_keras.attacks.spsa import SPSA
from gbn_keras.attacks.square import Square

__all__ = [
    "APGD",
    "FAB",
    "FGSM",
    "FMN",
    "MIFGSM",
    "PGD",
    "SPSA",
    "Attack",
    "Boundary",
    "BrendelBethge",
    "CarliniWagner",
    "ForcedBranch",
    "GateEvasion",
    "GateFooling",
    "GaussianNoise",
    "NAttack",
    "ShrinkingPGD",
    "SoftGates",
    "SoftGatesFMN",
    "Square",
    "Steering",
    "TargetedAPGD",
    "TargetedSoftGates",
]
