"""How close a normalization layer brings the domains (the paper's Figure 3)."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras.analysis.examples import paired
from gbn_keras.analysis.features import require_normalization, watch
from gbn_keras.analysis.guard import guarded
from gbn_keras.backend import Tensor


class Alignment(NamedTuple):
    """The features on one side of the layer.

    Attributes:
        score: The share of their variance that lies between different images, and not between one
            image's versions. It is 1 if the versions coincide. Each channel is first scaled to
            unit variance, so plain batch normalization leaves the score as it was.
        embedding: t-SNE's points, `(domains, images, 2)`.
    """

    score: float
    embedding: np.ndarray


@guarded
def feature_alignment(
    classifier: keras.Model, examples: Mapping[str, Any], *, layer: int = 0, seed: int = 0
) -> dict[str, Alignment]:
    """The features "before" and "after" the normalization layer number `layer`."""
    versions, layers = paired(classifier, examples), require_normalization(classifier)
    if layer not in range(-len(layers), len(layers)):
        raise InputError(f"`layer` must be from 0 to {len(layers) - 1}; got {layer}.")
    sides: dict[str, list[np.ndarray]] = {"before": [], "after": []}

    def record(seen: keras.Layer, features: np.ndarray, compute: Callable[[], Tensor]) -> Tensor:
        outputs = compute()
        if seen is layers[layer] and len(sides["before"]) == domain:
            sides["before"].append(features)
            sides["after"].append(ops.convert_to_numpy(outputs))
        return outputs

    for domain in range(len(versions)):
        watch(classifier, versions[domain], record)
    return {side: _alignment(np.stack(features), seed) for side, features in sides.items()}


def _alignment(features: np.ndarray, seed: int) -> Alignment:
    from sklearn.manifold import TSNE

    channels = features.reshape(-1, features.shape[-1])
    scaled = (features - channels.mean(0)) / np.maximum(channels.std(0), 1e-12)
    scaled = scaled.reshape(*features.shape[:2], -1)
    total = scaled.var(axis=(0, 1)).sum()
    points = scaled.reshape(-1, scaled.shape[-1])
    embedder = TSNE(perplexity=min(30, (len(points) - 1) / 3), init="random", random_state=seed)
    return Alignment(
        float(scaled.mean(0).var(0).sum() / total) if total else 1.0,
        embedder.fit_transform(points).reshape(*features.shape[:2], 2),
    )
