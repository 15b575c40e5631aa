"""Perceptual adversarial training (Laidlaw, Singla and Feizi, 2021)."""

import math
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers, ops

from gbn_core.errors import InputError
from gbn_core.layout import fits
from gbn_keras import backend
from gbn_keras.attacks.ascent import finite
from gbn_keras.attacks.losses import margin
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.calling.wrapped import image_shape_of
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.memory import Memory
from gbn_keras.methods.step import Step
from gbn_keras.threat import L2


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class PAT(Method):
    """Trains on the Fast Lagrangian perceptual attack. The threat is used only in validation.

    The attack raises the margin, less a growing penalty on LPIPS distance beyond `bound`. As in
    the authors' program, an image that is already misclassified is left clean.

    Args:
        steps: If given for each norm, the largest.
        bound: On the LPIPS distance.
        feature_model: From images to one or more channels-last feature maps; it is not trained.
            By default the classifier's own last activation at each resolution.
    """

    bound: float = 0.5
    feature_model: keras.Model | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attack != "pgd" or self.early_stop:
            raise InputError("PAT is its own attack. Leave out `attack` and `early_stop`.")

    def make_memory(self, classifier: keras.Model) -> Memory:
        return Perception(classifier, self.feature_model)

    def examples(self, step: Step) -> dict[str, Examples]:
        steps, bound = max(map(self.steps_in, step.threat.norms)), self.bound * step.warmup
        images = ops.reshape(step.images, (-1, step.pixels))

        def perceive(point: Tensor) -> tuple[Tensor, Tensor]:
            shaped = ops.reshape(point, (-1, *step.classifier.image_shape))
            maps, logits = step.memory.perceive(step.classifier.base, shaped)
            return lpips_embedding(maps), logits

        anchor, clean_logits = perceive(images)

        def advance(loop: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            index, point = loop
            decay = ops.power(0.1, ops.cast(index, "float32") / steps)

            def lagrangian(point: Tensor) -> tuple[Tensor, Tensor]:
                embedding, logits = perceive(point)
                excess = ops.relu(_distance(embedding, anchor) - bound)[:, 0]
                return margin(logits, step.labels) - excess / decay, embedding

            gradient, embedding = backend.input_gradient(lagrangian, point)
            direction = L2.direction(finite(gradient), point, ops.ones_like(point[:, :1]))
            # The step is sized in LPIPS, by how fast a small move changes the embedding.
            speed = _distance(perceive(point + 0.1 * direction)[0], embedding) / 0.1
            return index + 1, ops.clip(point + direction * bound * decay / (speed + 1e-4), 0.0, 1.0)

        start = ops.clip(images + 0.01 * backend.normal(ops.shape(images), step.fresh_seed()), 0, 1)
        _, point = backend.while_loop(lambda loop: loop[0] < steps, advance, (0, start))
        is_wrong = margin(clean_logits, step.labels)[:, None] > 0
        return {"perceptual": Examples(step.as_images(ops.where(is_wrong, images, point)))}


def _distance(embedding: Tensor, other: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(embedding - other), axis=1, keepdims=True) + 1e-12)


def lpips_embedding(feature_maps: list[Tensor]) -> Tensor:
    """Vectors whose l2 distance is LPIPS: unit length over channels, averaged over positions."""
    parts = []
    for features in feature_maps:
        features = ops.cast(features, "float32")
        positions = math.prod(features.shape[1:-1])
        squares = ops.sum(ops.square(features), axis=-1, keepdims=True)
        unit = features * ops.rsqrt((squares + 1e-10) * positions)
        parts.append(ops.reshape(unit, (-1, math.prod(features.shape[1:]))))
    return ops.concatenate(parts, axis=1)


class Perception(Memory):
    """Gives feature maps and the classifier's logits, in one pass where it can."""

    def __init__(self, classifier: keras.Model, feature_model: keras.Model | None) -> None:
        super().__init__()
        self.feature_model: Any = feature_model
        needed = image_shape_of(classifier)
        given = None if feature_model is None else image_shape_of(feature_model)
        if needed and given and not fits(needed, given):
            raise InputError(
                f"The feature model takes images of shape {given}, and the classifier {needed}. "
                "Give it the classifier's shape."
            )
        tapped = _tapped(classifier) if feature_model is None else None

        def perceive(base: Classifier, images: Tensor) -> tuple[list[Tensor], Tensor]:
            if tapped is None:
                maps = keras.tree.flatten(self.feature_model(images, training=False))
                return maps, base.logits(images)
            maps, outputs = tapped(base.inputs(images, ops), training=False)
            if len(classifier.outputs) > 1:
                return maps, base.logits(images)
            return maps, base.logits_of(outputs)

        self.perceive = perceive


def _tapped(classifier: keras.Model) -> keras.Model:
    by_size = {}
    for layer in classifier.layers if hasattr(classifier, "outputs") else ():
        activation = getattr(layer, "activation", keras.activations.linear)
        is_activation = isinstance(layer, layers.ReLU | layers.LeakyReLU)
        if (is_activation or activation is not keras.activations.linear) and layer.output.ndim == 4:
            by_size[layer.output.shape[1:3]] = layer.output
    if not by_size:
        raise InputError(
            "PAT finds no image-shaped activations among the classifier's own layers. "
            "Pass gbn.methods.PAT(feature_model=...)."
        )
    return keras.Model(classifier.inputs[0], (list(by_size.values()), classifier.outputs[0]))
