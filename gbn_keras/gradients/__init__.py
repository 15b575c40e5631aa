"""The kinds of gradient that attacks follow. Each serves any loss and any update rule."""

from gbn_keras.gradients.averaged import Averaged
from gbn_keras.gradients.backward import SkipPreprocessing, SoftenedActivations, StraightThrough
from gbn_keras.gradients.base import Exact, Gradient, GradientResult, Loss
from gbn_keras.gradients.gates import SoftenedGates, ThroughBranch, softened_gates
from gbn_keras.gradients.surrogate import Surrogate

__all__ = [
    "Averaged",
    "Exact",
    "Gradient",
    "GradientResult",
    "Loss",
    "SkipPreprocessing",
    "SoftenedActivations",
    "SoftenedGates",
    "StraightThrough",
    "Surrogate",
    "ThroughBranch",
    "softened_gates",
]
