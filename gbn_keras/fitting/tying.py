"""Trains the branches of gated layers as one, for a method's `tied_share` of the run."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from gbn_core.errors import InputError
from gbn_keras.backend import Tensor
from gbn_keras.layers.inspection import gated_layers
from gbn_keras.methods.step import Step


def _is_tied(model: Any) -> Tensor:
    share, clock = model.method.tied_share, model.clock
    return ops.logical_or(share == 1, clock.epochs_done() < ops.multiply(clock.epochs, share))


def branches_of(model: Any, domains: Tensor) -> Tensor:
    """While they are tied, every example takes the first. Frozen ones stay with their gates."""
    if not model.method.tied_share:
        return domains
    is_frozen = not any(layer.trainable for layer in gated_layers(model.classifier))
    return None if is_frozen else ops.where(_is_tied(model), 0, domains)


def require_tieable(classifier: keras.Model) -> None:
    if len({layer.trainable for layer in gated_layers(classifier)}) > 1:
        raise InputError(
            "The branches of the gated layers are to train as one, and some of those layers are "
            "frozen. Freeze all of them or none, or name a gated method."
        )


def mixture_of(model: Any, step: Step) -> Callable[[Tensor, Tensor], Tensor]:
    mixture = functools.partial(model.method.mixture, step)
    if not model.method.tied_share:
        return mixture
    return lambda own, gated: ops.where(_is_tied(model), own, mixture(own, gated))


def follow_the_first_branch(model: Any) -> None:
    """After an update."""
    for layer in gated_layers(model.classifier) if model.method.tied_share else ():
        for table in (layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance):
            if table is not None and layer.trainable:
                rows = ops.convert_to_tensor(table)
                first = ops.broadcast_to(rows[:1], rows.shape)
                table.assign(ops.where(_is_tied(model), first, rows))
