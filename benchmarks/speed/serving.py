"""Gated networks against the same ones with plain BN, in ONNX Runtime."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import gbn_keras as gbn
from benchmarks.speed.timing import Work, time_in_turn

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


def onnx_rows(threads: int, rounds: int) -> list[dict[str, Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A session that spins while it waits would steal time from the other.
    options.add_session_config_entry("session.force_spinning_stop", "1")

    def opened(model: Any) -> onnxruntime.InferenceSession:
        with tempfile.TemporaryDirectory() as folder:
            path = gbn.export.to_onnx(model, Path(folder, "model.onnx"))
            return onnxruntime.InferenceSession(path, options)

    def calls(session: onnxruntime.InferenceSession, batch: int) -> Work:
        shape = session.get_inputs()[0].shape[1:]
        feed = {"images": np.random.default_rng(0).random((batch, *shape), "float32")}
        return lambda: [session.run(None, feed) for _ in range(320 // batch)]

    rows = []
    for name, (build, batches) in MODELS.items():
        gated, plain = opened(build("gbn")), opened(build("bn"))
        rows += [
            time_in_turn(
                f"ONNX Runtime, {name}, 320 images in batches of {batch}",
                {"gbn": calls(gated, batch)},
                {"bn": calls(plain, batch)},
                rounds,
            )
            for batch in batches
        ]
    return rows
