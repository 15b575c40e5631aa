"""The conditions under which a model is attacked or analysed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from gbn_keras import backend


@contextlib.contextmanager
def measuring(*classifiers: Any) -> Iterator[None]:
    """In true float32. It also undoes the updates of a layer that is always called in training."""
    saved = [
        (weight, weight.numpy())
        for classifier in classifiers
        if isinstance(classifier, keras.Layer)
        for weight in classifier.non_trainable_weights
    ]
    try:
        with backend.true_float32():
            yield
    finally:
        for weight, before in saved:
            if not np.array_equal(weight.numpy(), before):
                weight.assign(before)
