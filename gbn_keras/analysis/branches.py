"""The branches of a gated model, and what its gates add to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from gbn_core.errors import InputError
from gbn_keras.analysis.features import require_normalization
from gbn_keras.analysis.guard import guarded
from gbn_keras.analysis.probe import Probe, require_gates
from gbn_keras.attacks import PGD
from gbn_keras.calling.keras_model import KerasSource
from gbn_keras.gradients import ThroughBranch
from gbn_keras.layers.conversion import with_replacements
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.inspection import gated_layers
from gbn_keras.rewriting import Rule, rewrite
from gbn_keras.threat import ThreatModel


@guarded
def branch_statistics(classifier: keras.Model) -> list[dict[str, np.ndarray]]:
    """Each layer's moving "mean" and "variance", both `(branches, channels)` (Figure 1)."""
    return [
        {
            "mean": np.atleast_2d(layer.moving_mean.numpy()),
            "variance": np.atleast_2d(layer.moving_variance.numpy()),
        }
        for layer in require_normalization(classifier)
    ]


@guarded
def forced_branch_accuracy(
    classifier: keras.Model, x: Any, y: Any, threat: ThreatModel, *, steps: int = 30, seed: int = 0
) -> dict[str, list[float]]:
    """For each norm and branch: the real model's accuracy under PGD on that branch (Table 2)."""
    probe = Probe(classifier, x, y)
    require_gates(probe.classifier)

    def accuracy(norm: str, branch: int) -> float:
        radius, gradient = threat.radii[norm], ThroughBranch(branch)
        attack = PGD(norm, radius, steps=steps, seed=seed, early_stop=True, gradient=gradient)
        return float(probe.survivors([attack], probe.is_correct).mean())

    branches = range(probe.classifier.num_domains)
    return {norm: [accuracy(norm, branch) for branch in branches] for norm in threat.norms}


@guarded
def gating_accuracy(
    classifier: keras.Model, x: Any, y: Any, threat: ThreatModel, *, steps: int = 30, seed: int = 0
) -> dict[str, dict[str, float]]:
    """For "soft" and "hard" gating: accuracy when "clean" and in each norm (Table 13).

    Hard gates pass no gradient, so both are attacked by APGD and through softened gates.
    """
    probed = Probe(classifier, x, y).classifier
    require_gates(probed)
    if not isinstance(probed.source, KerasSource) or not probed.source.is_copyable(
        probed.first_inputs()
    ):
        raise InputError(f"{classifier.name} cannot be copied, so its gating cannot be changed.")
    copies = {gating: rewrite(classifier, [_Gating(gating)]) for gating in ("soft", "hard")}
    return {
        gating: Probe(copy, x, y).accuracies(threat, steps, seed) for gating, copy in copies.items()
    }


@dataclass(frozen=True)
class _Gating(Rule):
    gating: str

    def adapt(self, layer: keras.Layer, original: keras.Layer) -> None:
        if isinstance(layer, GatedBatchNormalization):
            layer.gating = self.gating


@guarded
def with_fixed_gates(classifier: keras.Model, mixture: Sequence[float] | np.ndarray) -> keras.Model:
    """A plain BatchNormalization copy that mixes the branches by `mixture` for every image.

    Evaluate it to see what the gates are worth. It takes Functional and Sequential models whose
    layers have gates of their own.
    """
    gated, weights = gated_layers(classifier), np.asarray(mixture, "float32")
    if not gated or any(layer.gate is None for layer in gated):
        raise InputError("`with_fixed_gates` needs gated layers that each have their own gate.")
    if {(layer.num_domains,) for layer in gated} != {weights.shape} or not (
        weights.min() >= 0 and np.isclose(weights.sum(), 1)
    ):
        raise InputError(
            f"`mixture` must be {gated[0].num_domains} weights that sum to 1; got {mixture}."
        )
    plain = {
        id(layer): layers.BatchNormalization(
            epsilon=layer.epsilon, name=layer.name, dtype=layer.dtype_policy
        )
        for layer in gated
    }
    copy = with_replacements(classifier, plain)
    if gated_layers(copy):
        raise InputError(f"{classifier.name} has gated layers in code that cannot be rewritten.")
    for layer in gated:
        factors = layer.branch_factors(layer.moving_mean, layer.moving_variance)
        scale, shift = (weights @ ops.convert_to_numpy(each) for each in factors)
        zeros = np.zeros_like(scale)
        plain[id(layer)].set_weights([scale, shift, zeros, zeros + 1 - layer.epsilon])
    return copy
