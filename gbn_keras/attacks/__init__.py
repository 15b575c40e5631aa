"""Attacks. Each is `Attack(norm, radius, **options)`, called on `(classifier, images, labels)`."""

from gbn_keras.attacks.apgd import APGD, TargetedAPGD
from gbn_keras.attacks.base import Attack
from gbn_keras.attacks.boundary import Boundary
from gbn_keras.attacks.brendel_bethge import BrendelBethge
from gbn_keras.attacks.carlini_wagner import CarliniWagner
from gbn_keras.attacks.fab import FAB
from gbn_keras.attacks.fast_gradient import FGSM, MIFGSM
from gbn_keras.attacks.fmn import FMN, SoftGatesFMN
from gbn_keras.attacks.gate_aware import ForcedBranch, GateFooling, SoftGates, Steering
from gbn_keras.attacks.gaussian_noise import GaussianNoise
from gbn_keras.attacks.nattack import NAttack
from gbn_keras.attacks.pgd import PGD
from gbn_keras.attacks.spsa import SPSA
from gbn_keras.attacks.square import Square
from gbn_keras.attacks.targeted_gates import GateEvasion, TargetedSoftGates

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
    "SoftGates",
    "SoftGatesFMN",
    "Square",
    "Steering",
    "TargetedAPGD",
    "TargetedSoftGates",
]
