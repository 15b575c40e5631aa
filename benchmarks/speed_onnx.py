"""ResNet-20 with pooled gates against the same net with plain BN, in ONNX Runtime."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import export
import gbn_keras as gbn
from benchmarks.timing import Work, race

SHAPE = (32, 32, 3)


def onnx_rows(threads: int, rounds: int) -> list[dict[str, Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A session that spins while it waits would steal time from the other.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = {}
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("gbn", "bn"):
            path = export.to_onnx(
                gbn.models.resnet20(SHAPE, 10, kind), Path(folder, f"{kind}.onnx")
            )
            sessions[kind] = onnxruntime.InferenceSession(path, options)

    def calls(kind: str, batch: int) -> dict[str, Work]:
        feed = {"images": np.random.default_rng(0).random((batch, *SHAPE), "float32")}
        return {kind: lambda: [sessions[kind].run(None, feed) for _ in range(640 // batch)]}

    return [
        race(
            f"ONNX Runtime, ResNet-20, 640 images in batches of {batch}",
            calls("gbn", batch),
            calls("bn", batch),
            rounds,
        )
        for batch in (64, 1)
    ]
