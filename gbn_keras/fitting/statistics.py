"""Estimates the moving statistics anew, where they lag behind the weights after training."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from scipy import stats

from gbn_keras import backend
from gbn_keras.attacks.losses import is_right
from gbn_keras.backend import Tensor
from gbn_keras.fitting import objective, steps, tying
from gbn_keras.fitting.state import packed, unpack_into
from gbn_keras.inputs import unit_range
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.inspection import all_layers
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.layers.routing import routing
from gbn_keras.methods.training_classifier import TrainingClassifier
from gbn_keras.rewriting import rewrite
from gbn_keras.rewriting.normalization import NoMomentum

Batch = tuple[Any, Any]

# The images that show a lag, and the further ones that an estimate takes.
PROBED_IMAGES, FURTHER_IMAGES = 256, 768
# A smaller batch counts as this many images, since it costs about as much.
SMALLEST_BATCH = 16
SIGNIFICANCE = 0.01


class Inference(NamedTuple):
    """How many clean training images the classifier gets right, and did with its old statistics."""

    images: int
    right: int
    right_before: int

    @property
    def is_renewed(self) -> bool:
        return self.right != self.right_before

    def describe(self) -> str:
        return (
            "The moving statistics lagged behind the weights, and were estimated anew. Clean "
            f"accuracy on {self.images} training images went from "
            f"{self.right_before / self.images:.0%} to {self.right / self.images:.0%}."
        )


def _moving_layers(classifier: keras.Model) -> list[keras.Layer]:
    kinds = keras.layers.BatchNormalization, GatedBatchNormalization, ModeNormalization
    return [
        layer
        for layer in all_layers(classifier)
        if isinstance(layer, kinds) and layer.built and layer.trainable and layer.momentum < 1
        # Renormalization trains with its statistics, so no batch's own moments replace them.
        if not getattr(layer, "renorm", False)
    ]


def moving_statistics(classifier: keras.Model) -> list[keras.Variable]:
    """Those that training moves."""
    layers = _moving_layers(classifier)
    return [each for layer in layers for each in (layer.moving_mean, layer.moving_variance)]


def packed_statistics(classifier: keras.Model) -> bytes:
    return packed(moving_statistics(classifier))


def leading_batches(batches: Iterator[Any], images: int) -> Iterator[Any]:
    """Takes no more from `batches` than hold that many images."""
    while images > 0 and (batch := next(batches, None)) is not None:
        images -= max(len(keras.tree.flatten(batch)[0]), SMALLEST_BATCH)
        yield batch


def renew_if_lagging(model: Any, training_batches: Iterable[Any]) -> Inference | None:
    """Changes nothing but the moving statistics, and those only for the better.

    It runs on one device. The result is None if there are no batches.
    """
    batches = (steps.unpacked(batch)[:2] for batch in training_batches)
    probes = list(leading_batches(batches, PROBED_IMAGES))
    if not probes:
        return None
    before = _clean_hits(model, probes, training=False)
    unchanged = Inference(len(before), int(before.sum()), int(before.sum()))
    statistics = moving_statistics(model.classifier)
    if not statistics or not model.attacked.is_copyable:
        return unchanged
    if not _is_clearly_better(_clean_hits(model, probes, training=True), before):
        return unchanged

    survey, old = _compiled_survey(model), packed(statistics)
    further = leading_batches(batches, FURTHER_IMAGES)
    surveys = [survey(*each) for each in enumerate(itertools.chain(probes, further))]
    for index, variable in enumerate(statistics):
        observed = np.stack([each.moments[index] for each in surveys])
        variable.assign(_mean_of_observed(observed, variable.numpy()))
    tying.follow_the_first_branch(model)

    after = _clean_hits(model, probes, training=False)
    clean_gain = after.sum() - before.sum()
    attacked_gain = sum(survey(*each).right for each in enumerate(probes)) - sum(
        each.right for each in surveys[: len(probes)]
    )
    # A model that names one class resists every attack, so a loss under attack alone is no harm.
    if clean_gain > 0 and clean_gain + attacked_gain >= 0:
        return unchanged._replace(right=int(after.sum()))
    unpack_into(statistics, old)
    return unchanged


def _clean_hits(model: Any, batches: list[Batch], training: bool) -> np.ndarray:
    """Uncompiled, since a trace would cost more than these few passes."""
    hits = []
    for images, labels in batches:
        with _leaving_no_trace(model), routing(0 if training else None):
            logits = model.attacked.logits(unit_range(images), training)
        classes = objective.class_numbers(labels, model.num_classes)
        hits.append(ops.convert_to_numpy(is_right(logits, classes)))
    return np.concatenate(hits).astype(bool)


def _is_clearly_better(hits: np.ndarray, than: np.ndarray) -> bool:
    """McNemar's test."""
    won, lost = int((hits & ~than).sum()), int((than & ~hits).sum())
    return stats.binom.sf(won - 1, won + lost, 0.5) < SIGNIFICANCE


class _Survey(NamedTuple):
    """Of the examples that the method makes from one batch."""

    right: Tensor  # in inference, as the mean over the versions of each image
    moments: list[Tensor]  # one for each of the moving statistics


def _compiled_survey(model: Any) -> Callable[[int, Batch], _Survey]:
    forgetful = rewrite(model.classifier, [NoMomentum(_moving_layers(model.classifier))])
    survey = functools.partial(_survey, model, forgetful)
    compiled = backend.compile_function(survey, _variables(model))
    return lambda number, batch: keras.tree.map_structure(
        ops.convert_to_numpy, compiled(np.int32(number), *batch)
    )


def _survey(
    model: Any, forgetful: keras.Model, number: Tensor, images: Tensor, labels: Tensor
) -> _Survey:
    with _leaving_no_trace(model), routing():
        # Training's steps have the numbers from 0, and validation has -1.
        step = steps.training_step(model, (images, labels), -2 - number, may_fuse=False)
        versions = model.method.examples(step)
        together, domains = steps.joined(step, versions)
        hits = is_right(step.logits(together), ops.tile(step.labels, [len(versions)]))
        step.classifier = TrainingClassifier(
            model.attacked.through(forgetful), tuple(images.shape[1:])
        )
        steps.training_pass(model, step, together, domains)
        moments = [each.value for each in moving_statistics(model.classifier)]
    return _Survey(ops.sum(hits) / len(versions), moments)


def _mean_of_observed(moments: np.ndarray, old: np.ndarray) -> np.ndarray:
    """A layer that is called in inference mode, or a branch with no example, returns `old`."""
    is_observed = (moments != old) & np.isfinite(moments)
    counts = is_observed.sum(axis=0)
    total = np.where(is_observed, moments, 0).sum(axis=0, dtype="float64")
    return np.where(counts > 0, total / np.maximum(counts, 1), old).astype(old.dtype)


def _variables(model: Any) -> list[keras.Variable]:
    return [*model.classifier.variables, *model.clock.variables, *model.memory.variables]


def _leaving_no_trace(model: Any) -> keras.StatelessScope:
    """Statistics and dropout's seeds change only within it."""
    return keras.StatelessScope([(each, each.value) for each in _variables(model)])
