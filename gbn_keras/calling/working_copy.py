"""A private copy of a Keras model, whose layers can be switched without touching the user's."""

import random
import warnings
from typing import Any

import keras
import numpy as np

from gbn_keras.calling.keras_model import KerasSource
from gbn_keras.layers.conversion import is_graph, with_replacements
from gbn_keras.layers.fast_paths import has_fast_paths
from gbn_keras.layers.inspection import all_layers


class WorkingCopy:
    """The sources with which to judge and to attack a model, both in float32.

    A model whose code cannot be copied faithfully, as a subclassed one, stands in for itself.
    """

    def __init__(self, original: KerasSource, inputs: np.ndarray, is_fast: bool = True) -> None:
        self._original, self._inputs = original, inputs
        model = original.model
        is_mixed = any(each.compute_dtype != each.variable_dtype for each in all_layers(model))
        is_fast = is_fast and has_fast_paths(model)
        self._copy = copy = _copied(model) if is_mixed or is_fast else None
        reference = (lambda: copy) if copy is not None and self.follow() else original.reference
        self._copy = None if reference is original.reference else copy
        self.attacked = KerasSource(reference, in_float32=is_mixed or is_fast, is_fast=is_fast)
        self.judged = self.attacked if is_mixed or self._copy is None else original

    def follow(self) -> bool:
        """Takes the model's present weights, and says whether the two then agree."""
        if (copy := self._copy) is None:
            return True
        try:
            copy.set_weights(self._original.model.get_weights())
            expected = self._original.run(self._inputs)
            found = KerasSource(lambda: copy).run(self._inputs)
        except Exception:  # A layer rebuilt from an incomplete config may fail in any way.
            return False
        return expected.keys() == found.keys() and all(
            are_alike(found[name].astype("float32"), each.astype("float32"))
            for name, each in expected.items()
        )


def _copied(model: Any) -> keras.Model | None:
    if not isinstance(model, keras.Model) or not is_graph(model):
        return None
    # New layers draw their seeds from Python's generator, which a seeded run goes on using.
    state = random.getstate()
    try:
        with warnings.catch_warnings(action="ignore"):
            return with_replacements(model, {})
    except Exception:
        return None
    finally:
        random.setstate(state)


def are_alike(outputs: np.ndarray, others: np.ndarray) -> bool:
    """Equal up to float32 rounding."""
    tolerance = 1e-4 * np.abs(np.nan_to_num(outputs, posinf=0, neginf=0)).max()
    return outputs.shape == others.shape and np.allclose(
        outputs, others, rtol=0, atol=tolerance, equal_nan=True
    )
