"""Which precision trains fastest on the device at hand."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from gbn_keras.calling.wrapped import WrappedModel
from gbn_keras.layers.gates import SharedGate
from gbn_keras.layers.inspection import all_layers, computing_in


def cpu_has_bfloat16_units() -> bool:
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith(("SSE", "AVX2")):
        return False
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(info.read_text().split())


def fastest_precision(classifier: keras.Model, gpus: list[dict[str, Any]]) -> str:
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
def training_in(classifier: keras.Model, precision: str) -> Iterator[None]:
    """Attacks need exact logits and a noise gate exact pixels, so those stay in float32."""
    noise_gates = [
        layer
        for layer in all_layers(classifier)
        if isinstance(layer, SharedGate) and layer.kind == "noise"
    ]
    with computing_in(classifier, precision), contextlib.ExitStack() as stack:
        for layer in (_last_layer(classifier), *noise_gates):
            stack.enter_context(computing_in(layer, "float32"))
        yield


def _last_layer(classifier: keras.Model) -> keras.Layer:
    inner = classifier.model if isinstance(classifier, WrappedModel) else None
    return getattr(inner or classifier, "layers", [classifier])[-1]
