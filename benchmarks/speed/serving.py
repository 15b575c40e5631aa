"""What gates and certified radii add to the time of an export."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnxruntime
import tensorflow as tf

import gbn_keras as gbn
from benchmarks.speed.timing import Work, time_in_turn

IMAGES = 320
_RESNET20 = functools.partial(gbn.models.resnet20, (32, 32, 3), 10)
_PHOTO_MODEL = functools.partial(
    gbn.models.backbone, "resnet18", (64, 64, 3), 5, weights=None, stages=3
)
# Each takes the normalization. Then the batch sizes to time.
MODELS: dict[str, tuple[Callable[..., Any], tuple[int, ...]]] = {
    "ResNet-20, pooled gates": (functools.partial(_RESNET20, gates="pooled"), (64, 1)),
    "ResNet-20, noise gate": (functools.partial(_RESNET20, gates="noise"), (64,)),
    "3 stages of ResNet-18, noise gate": (_PHOTO_MODEL, (64, 1)),
}


def _session(model: keras.Model, threads: int) -> Callable[[np.ndarray], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A session that spins while it waits would steal time from the other.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        path = gbn.export.to_onnx(model, Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    return lambda images: session.run(None, {"images": images})


def _signature(model: keras.Model) -> Callable[[np.ndarray], Any]:
    with tempfile.TemporaryDirectory() as folder:
        loaded = tf.saved_model.load(gbn.export.to_saved_model(model, Path(folder, "saved")))
    return lambda images: loaded.signatures["serving_default"](images=images)


def _calls(serve: Callable[[np.ndarray], Any], shape: tuple[int, ...]) -> Work:
    images = np.random.default_rng(0).random(shape, "float32")
    return lambda: [serve(images) for _ in range(IMAGES // len(images))]


def _rows(
    name: str, exports: dict[str, Any], shape: tuple[int, ...], batches: Sequence[int], rounds: int
) -> list[dict[str, Any]]:
    """`exports` holds ours, and then the reference."""
    rows = []
    for batch in batches:
        ours, reference = ({side: _calls(each, (batch, *shape))} for side, each in exports.items())
        work = f"{name}, {IMAGES} images in batches of {batch}"
        rows.append(time_in_turn(work, ours, reference, rounds))
    return rows


def onnx_rows(threads: int, rounds: int) -> list[dict[str, Any]]:
    rows = []
    for name, (build, batches) in MODELS.items():
        models = {normalization: build(normalization) for normalization in ("gbn", "bn")}
        exports = {side: _session(model, threads) for side, model in models.items()}
        shape = models["bn"].input_shape[1:]
        rows += _rows(f"ONNX Runtime, {name}", exports, shape, batches, rounds)
    return rows


def radii_rows(threads: int, rounds: int) -> list[dict[str, Any]]:
    shape, rows = (64, 64, 3), []
    proven = gbn.models.lipschitz_net(shape, 5)
    # As a part of another model, the same layers have no proof.
    models = {
        "with radii": proven,
        "logits alone": keras.Model(proven.inputs[0], proven.outputs[0]),
    }
    runtimes: dict[str, Callable[..., Any]] = {
        "ONNX Runtime": functools.partial(_session, threads=threads),
        "SavedModel": _signature,
    }
    for runtime, opened in runtimes.items():
        exports = {side: opened(model) for side, model in models.items()}
        rows += _rows(f"{runtime}, `lipschitz_net`", exports, shape, (64, 1), rounds)
    return rows
