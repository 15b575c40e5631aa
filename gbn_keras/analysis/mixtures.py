"""Normalization statistics from other mixtures of domains (the paper's Appendices A.2 and B)."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from gbn_core.errors import InputError
from gbn_keras.analysis.examples import paired
from gbn_keras.analysis.features import watch
from gbn_keras.analysis.guard import guarded
from gbn_keras.analysis.probe import Probe
from gbn_keras.backend import Tensor
from gbn_keras.calling.measuring import measuring
from gbn_keras.threat import ThreatModel

Mixture = Mapping[str, float]


class Gap(NamedTuple):
    """How a statistic differs between two mixtures, in every channel of every layer.

    Means are in standard deviations of the first mixture, and variances in its variance.
    """

    predicted: np.ndarray
    measured: np.ndarray


@guarded
def accuracy_by_mixture(
    classifier: keras.Model,
    examples: Mapping[str, Any],
    y: Any,
    threat: ThreatModel,
    mixtures: Mapping[str, Mixture | None],
    *,
    steps: int = 30,
    seed: int = 0,
) -> dict[str, dict[str, float]]:
    """Accuracy when "clean" and in each norm, with moving statistics from each named mixture.

    All branches take the mixture's statistics and keep their own gamma and beta. Nothing is
    retrained, the model is attacked afresh each time, and it ends as it began.

    Args:
        mixtures: By name, a weight for some domains of `examples`; `None` is the model as trained.
    """
    versions, accuracies = paired(classifier, examples), {}
    if "clean" not in examples:
        raise InputError('`examples` must hold the "clean" images.')
    for name, mixture in mixtures.items():
        with measuring(classifier):
            if mixture is not None:
                _estimate_statistics(classifier, versions, _weights(mixture, examples))
            probe = Probe(classifier, examples["clean"], y)
            accuracies[name] = probe.accuracies(threat, steps, seed)
    return accuracies


def _estimate_statistics(
    classifier: keras.Model, versions: np.ndarray, weights: np.ndarray
) -> None:
    versions, weights = versions[weights > 0], weights[weights > 0]

    def estimate(layer: keras.Layer, features: np.ndarray, compute: Callable[[], Tensor]) -> Tensor:
        values = features.reshape(len(weights), -1, features.shape[-1])
        mean = weights @ values.mean(1)
        variance = weights @ np.square(values - mean).mean(1)
        for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            moving.assign(np.broadcast_to(value, moving.shape).astype("float32"))
        return compute()

    watch(classifier, np.concatenate(versions), estimate)


@guarded
def mixture_gap(
    classifier: keras.Model, examples: Mapping[str, Any], first: Mixture, second: Mixture
) -> dict[str, Gap]:
    """Theorem 1 against measurement, for the "mean" and "variance" that enter the layers.

    The prediction takes each domain's moments from the even images. The measurement pools the odd
    images' versions in each mixture's proportions, so the two share no image.
    """
    versions = paired(classifier, examples)
    before, after = _weights(first, examples), _weights(second, examples)
    moments: list[np.ndarray] = []

    def record(layer: keras.Layer, features: np.ndarray, compute: Callable[[], Tensor]) -> Tensor:
        values = features.reshape(len(features), -1, features.shape[-1]).astype("float64")
        moments.append(np.stack([values.mean(1), np.square(values).mean(1)]))
        return compute()

    by_domain = []
    for images in versions:
        watch(classifier, images, record)
        by_domain.append(np.concatenate(moments, axis=-1))
        moments.clear()
    # Each is (domains, images, channels).
    means, squares = np.stack(by_domain, axis=1)

    mu, t, change = means[:, ::2].mean(1), squares[:, ::2].mean(1), after - before
    mean_gap = change @ mu
    variance_gap = change @ t - 2 * (before @ mu) * mean_gap - mean_gap**2

    def pooled(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = weights @ means[:, 1::2].mean(1)
        return mean, weights @ squares[:, 1::2].mean(1) - mean**2

    (mean, variance), (other_mean, other_variance) = pooled(before), pooled(after)
    unit = np.maximum(variance, 1e-12)
    return {
        "mean": Gap(mean_gap / unit**0.5, (other_mean - mean) / unit**0.5),
        "variance": Gap(variance_gap / unit, (other_variance - variance) / unit),
    }


def _weights(mixture: Mixture, examples: Mapping[str, Any]) -> np.ndarray:
    weights = np.array([mixture.get(name, 0.0) for name in examples], "float64")
    if mixture.keys() - examples.keys() or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise InputError(
            f"A mixture gives positive weights to some of {', '.join(examples)}; got {mixture}."
        )
    return weights / weights.sum()
