"""Which precision trains fastest on the device at hand, and which layers can take it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.calling.adapter import Adapter
from gbn_keras.calling.wrapped import WrappedModel
from gbn_keras.fitting.trainee import adapter_for
from gbn_keras.layers.gates import SharedGate
from gbn_keras.layers.inspection import all_layers, computing_in
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.layers.routing import routing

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
    """Of those that the classifier works in. See `training_in` for `trial_shape`."""
    fastest = _fastest_on_device(classifier, gpus)
    return "float32" if _layers_to_keep(classifier, fastest, trial_shape) is None else fastest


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
    return (
        "mixed_bfloat16" if max(widths, default=0) >= 64 and cpu_has_bfloat16_units() else "float32"
    )


@contextlib.contextmanager
def training_in(
    classifier: keras.Model, precision: str, trial_shape: tuple[int, ...] | None = None
) -> Iterator[None]:
    """Switches the classifier's layers to `precision`, except those that need float32.

    Args:
        trial_shape: Of an image, for a model that is not known to work in mixed precision.
    """
    kept = _layers_to_keep(classifier, precision, trial_shape)
    if kept is None:
        raise InputError(f"The model does not work in {precision}. Use --precision float32.")
    with _switched(classifier, precision, kept):
        yield


@contextlib.contextmanager
def _switched(classifier: keras.Model, precision: str, kept: list[keras.Layer]) -> Iterator[None]:
    """Attacks need exact logits, a noise gate exact pixels, and modes exact weights."""
    layers = all_layers(classifier)
    exact = [
        _last_layer(classifier),
        *(layer for layer in layers if isinstance(layer, SharedGate) and layer.kind == "noise"),
        *(layer.gate for layer in layers if isinstance(layer, ModeNormalization)),
    ]
    with computing_in(classifier, precision, kept), contextlib.ExitStack() as stack:
        for layer in exact:
            stack.enter_context(computing_in(layer, "float32"))
        yield


def _layers_to_keep(
    classifier: keras.Model, precision: str, trial_shape: tuple[int, ...] | None
) -> list[keras.Layer] | None:
    """The fewest that must stay as they are; None if no choice works."""
    if precision == "float32":
        return []
    choices = _choices_to_keep(classifier)
    if trial_shape is None:
        return choices[0]
    adapter = adapter_for(classifier, trial_shape)
    with computing_in(classifier, "float32"):
        expected = _trial_logits(adapter)
    for kept in choices:
        with _switched(classifier, precision, kept):
            if _works(adapter, expected):
                return kept
    return None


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
    package = type(layer).__module__.partition(".")[0]
    return package not in ("keras", "gbn_keras") or isinstance(layer, keras.layers.Lambda)


def _works(adapter: Adapter, expected: np.ndarray) -> bool:
    try:
        gap = np.abs(_trial_logits(adapter) - expected).max()
    except Exception:  # The author's code may fail in any way on another dtype.
        return False
    return bool(gap <= TOLERANCE * max(np.abs(expected).max(), 1.0))


def _trial_logits(adapter: Adapter) -> np.ndarray:
    """Of two images, which also go through an attack's pass and a training pass."""
    images = ops.convert_to_tensor(adapter.probes[:2])
    # The scope drops what the passes would change.
    with keras.StatelessScope():
        with routing():
            _, logits = backend.input_gradient(lambda at: (adapter.logits(at),) * 2, images)
        with routing(0):
            adapter.logits(images, training=True)
    return ops.convert_to_numpy(logits)


def _last_layer(classifier: keras.Model) -> keras.Layer:
    inner = classifier.model if isinstance(classifier, WrappedModel) else None
    return getattr(inner or classifier, "layers", [classifier])[-1]
