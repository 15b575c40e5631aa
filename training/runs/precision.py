"""Which precision trains fastest on the device at hand, and which layers can take it."""

import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.calling.wrapped import WrappedModel, classifier_in_training
from gbn_keras.layers.gates import SharedGate
from gbn_keras.layers.inspection import all_layers, is_graph
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.layers.routing import routing
from gbn_keras.rewriting import Precision, float32_rules, rewrite

# Of the largest logit. Rounding to 16 bits moves a deep network's by a few percent.
TOLERANCE = 0.25


def cpu_has_bfloat16_units() -> bool:
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith(("SSE", "AVX2")):
        return False
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(info.read_text().split())


def fastest_precision(
    classifier: keras.Model, gpus: list[dict[str, Any]], trial_shape: tuple[int, ...] | None = None
) -> str:
    """Of those that the classifier works in. See `in_precision` for `trial_shape`."""
    fastest = _fastest_on_device(classifier, gpus)
    return "float32" if _working_copy(classifier, fastest, trial_shape) is None else fastest


def _fastest_on_device(classifier: keras.Model, gpus: list[dict[str, Any]]) -> str:
    if gpus:
        generation = min(gpu.get("compute_capability", (0,))[0] for gpu in gpus)
        return (
            "mixed_bfloat16"
            if generation >= 8
            else "mixed_float16"
            if generation == 7
            else "float32"
        )
    # With few channels the casts cost more than bfloat16 saves.
    widths = [
        layer.filters for layer in all_layers(classifier) if isinstance(layer, keras.layers.Conv2D)
    ]
    pays = max(widths, default=0) >= 64 and backend.uses_cpu_kernels() and cpu_has_bfloat16_units()
    return "mixed_bfloat16" if pays else "float32"


def in_precision(
    classifier: keras.Model, precision: str, trial_shape: tuple[int, ...] | None = None
) -> keras.Model:
    """The classifier's variables in a model that computes in `precision`, where its layers can.

    Args:
        trial_shape: Of an image, for a model that is not known to work in mixed precision.
    """
    if (copy := _working_copy(classifier, precision, trial_shape)) is None:
        raise InputError(f"The model does not work in {precision}. Use --precision float32.")
    return copy


def _working_copy(
    classifier: keras.Model, precision: str, trial_shape: tuple[int, ...] | None
) -> keras.Model | None:
    """With the fewest layers left as they are; None if no choice works."""
    if precision == "float32":
        return rewrite(classifier, float32_rules(classifier))
    exact = _exact_layers(classifier)
    choices = [Precision(precision, kept, exact) for kept in _choices_to_keep(classifier)]
    if trial_shape is None:
        return rewrite(classifier, choices[:1])
    expected = _trial_logits(rewrite(classifier, float32_rules(classifier)), trial_shape)
    for rule in choices:
        try:
            copy = rewrite(classifier, [rule])
            gap = np.abs(_trial_logits(copy, trial_shape) - expected).max()
        except Exception:  # The author's code may fail in any way on another dtype.
            continue
        if gap <= TOLERANCE * max(np.abs(expected).max(), 1.0):
            return copy
    return None


def _exact_layers(classifier: keras.Model) -> list[keras.Layer]:
    """Attacks need exact logits, a noise gate exact pixels, and modes exact weights."""
    layers = all_layers(classifier)
    exact = [
        _last_layer(classifier),
        *(layer for layer in layers if isinstance(layer, SharedGate) and layer.kind == "noise"),
        *(layer.gate for layer in layers if isinstance(layer, ModeNormalization)),
    ]
    return [inner for layer in exact for inner in all_layers(layer)]


def _choices_to_keep(classifier: keras.Model) -> list[list[keras.Layer]]:
    """Ever more cautious guesses at the layers that the author pinned to float32.

    A pin shows only beside layers in mixed precision. In a float32 model it leaves no mark.
    """
    layers = all_layers(classifier)
    is_mixed = any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)
    pinned = [layer for layer in layers if is_mixed and layer.compute_dtype == "float32"]
    custom = [layer for layer in layers if _is_custom(layer)]
    simple = [layer for layer in custom if len(all_layers(layer)) == 1]
    weightless = [layer for layer in layers if not layer.trainable_weights]
    enclosed = [inner for layer in custom for inner in all_layers(layer)]
    return [pinned, pinned + simple, pinned + simple + weightless, pinned + weightless + enclosed]


def _is_custom(layer: keras.Layer) -> bool:
    kind = type(layer)
    is_stock = kind in vars(keras.layers).values() and kind is not keras.layers.Lambda
    is_ours = keras.saving.get_registered_name(kind).startswith("gbn_keras>")
    return not (is_stock or is_ours or is_graph(layer))


def _trial_logits(model: keras.Model, image_shape: tuple[int, ...]) -> np.ndarray:
    """Of two images, which also go through an attack's pass and a training pass."""
    classifier = classifier_in_training(model, image_shape)
    images = ops.convert_to_tensor(classifier.probes[:2])
    # The scope drops what the passes would change.
    with keras.StatelessScope():
        with routing():
            _, logits = backend.input_gradient(lambda at: (classifier.logits(at),) * 2, images)
        with routing(0):
            classifier.logits(images, training=True)
    return ops.convert_to_numpy(logits)


def _last_layer(classifier: keras.Model) -> keras.Layer:
    inner = classifier.model if isinstance(classifier, WrappedModel) else None
    return getattr(inner or classifier, "layers", [classifier])[-1]
