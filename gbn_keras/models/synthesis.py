"""Analysis by synthesis (Schott et al., 2019) as a classifier."""

from collections.abc import Sequence

import keras

from gbn_core.errors import InputError, require_count
from gbn_keras.layers.synthesis import SIDE, Synthesis


def analysis_by_synthesis(
    input_shape: Sequence[int], num_classes: int, *, samples: int = 8000, steps: int = 50
) -> keras.Model:
    """One variational autoencoder for each class, for 28x28 images. Train it with `"abs"`.

    A logit is minus the smallest loss that a search finds among that class's latents. The gradient
    holds that latent fixed, which at a minimum is the true gradient. It needs TensorFlow, cannot be
    exported, and keeps the samples' images in memory: 250 MB for ten classes of grey images.

    Args:
        samples: The fixed latents, of which the best is each search's start.
        steps: Of Adam, which refine it.
    """
    shape = tuple(input_shape) if isinstance(input_shape, Sequence) else ()
    if len(shape) != 3 or shape[:2] != (SIDE, SIDE):
        raise InputError(
            f"analysis_by_synthesis takes images of shape ({SIDE}, {SIDE}, channels); got "
            f"{input_shape!r}. In a run, add --image-size {SIDE}."
        )
    require_count("input_shape[2]", shape[2])
    images = keras.Input(shape, dtype="float32", name="images")
    logits = Synthesis(num_classes, samples, steps, name="logits")(images)
    return keras.Model(images, logits, name="analysis_by_synthesis")
