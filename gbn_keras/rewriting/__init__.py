"""Copies of a model that share its variables, and compute faster or in another precision."""

from gbn_keras import backend
from gbn_keras.rewriting.convolutions import (
    FastConvolutions,
    MergePadding,
    WinogradInTraining,
    quick_convolution,
)
from gbn_keras.rewriting.copying import Rule, rewrite
from gbn_keras.rewriting.normalization import (
    FlatStandardization,
    FoldNormalization,
    FusedNormalization,
)
from gbn_keras.rewriting.precision import Precision, float32_rules
from gbn_keras.rewriting.tiling import same_padding

__all__ = [
    "Precision",
    "Rule",
    "float32_rules",
    "inference_rules",
    "quick_convolution",
    "rewrite",
    "same_padding",
    "training_rules",
]


def inference_rules() -> list[Rule]:
    """For `training=False`: the same outputs and input gradients, but none for the weights."""
    if not backend.uses_cpu_kernels():
        return []
    return [FastConvolutions(), MergePadding(), FoldNormalization(), FlatStandardization()]


def training_rules() -> list[Rule]:
    """For `training=True`: the same outputs, gradients and statistics."""
    return [WinogradInTraining(), FusedNormalization()] if backend.uses_cpu_kernels() else []
