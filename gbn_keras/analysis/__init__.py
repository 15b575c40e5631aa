"""The numbers behind the paper's figures, for any Keras classifier that they fit.

Images and labels are as for `gbn.evaluate`. `examples` is what `domain_examples` returns: the same
images, clean and attacked in each norm. The attacks here are short, to show how a model behaves;
they overstate its robustness, so publish `gbn.evaluate`'s figures.
"""

from gbn_keras.analysis.alignment import Alignment, feature_alignment
from gbn_keras.analysis.branches import (
    branch_statistics,
    forced_branch_accuracy,
    gating_accuracy,
    with_fixed_gates,
)
from gbn_keras.analysis.curves import accuracy_by_radius, accuracy_by_steps
from gbn_keras.analysis.examples import domain_examples, gate_fooling_examples
from gbn_keras.analysis.fourier import fourier_sensitivity
from gbn_keras.analysis.gates import gate_confusion
from gbn_keras.analysis.mixtures import Gap, accuracy_by_mixture, mixture_gap

__all__ = [
    "Alignment",
    "Gap",
    "accuracy_by_mixture",
    "accuracy_by_radius",
    "accuracy_by_steps",
    "branch_statistics",
    "domain_examples",
    "feature_alignment",
    "forced_branch_accuracy",
    "fourier_sensitivity",
    "gate_confusion",
    "gate_fooling_examples",
    "gating_accuracy",
    "mixture_gap",
    "with_fixed_gates",
]
