"""Refuses a batch that cannot fit in memory, before it fills it."""

import math

import keras

from gbn_core.errors import InputError
from gbn_keras.layers.inspection import all_layers
from gbn_keras.methods import Fast, Method
from training.data.limits import GIB, available_memory
from training.data.split import ImageShape
from training.recipes import Recipe

# A lower bound: the float32 output of each convolution or dense layer, and two more of its size.
BYTES_FOR_A_FEATURE = 12


def require_room(
    recipe: Recipe, method: Method, classifier: keras.Model, shape: ImageShape, batch: int
) -> None:
    """For training on a CPU. A GPU has a memory of its own, and fails at once when that is full."""
    versions = 1 if isinstance(method, Fast) or not method.is_adversarial else 2
    needed = batch * versions * BYTES_FOR_A_FEATURE * _features(classifier, shape)
    if needed > (free := available_memory()):
        raise InputError(
            f"Training {recipe.model} on {batch:,} images of {shape[0]}x{shape[1]} at once takes "
            f"at least {needed / GIB:,.1f} GiB of memory, and {free / GIB:,.1f} GiB are free. "
            "Lower --batch-size or --image-size."
        )


def _features(classifier: keras.Model, shape: ImageShape) -> int:
    """Of one image. A layer of open size counts as if it had an eighth of the image's sides."""
    total = math.prod(shape)
    for layer in all_layers(classifier):
        # A layer of a subclassed model has no symbolic output.
        if hasattr(layer, "kernel") and (output := getattr(layer, "output", None)) is not None:
            total += math.prod(size or max(min(shape[:2]) // 8, 1) for size in output.shape[1:])
    return total
