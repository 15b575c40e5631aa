"""Gates against plain BN on photos, at the same steps, on held-out training images.

    python -m benchmarks.methods.photos flowers/ --size 48 --epochs 5 --validated 200

It decides the automatic method, so it reads no test image. Each seed holds out other images.
"""

import argparse
from pathlib import Path
from typing import Any

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras
import numpy as np

from benchmarks.manual.tables import photo_gates
from benchmarks.measurements import Results
from benchmarks.methods.trials import trial

SHARED_KEYS: dict[str, Any] = {
    "model": "resnet18",
    "stages": 3,
    "batch_size": 64,
    "weight_decay": 0.05,
    "flip": True,
    "balance": False,
    "method_options": {"l1_steps": 1, "highest_spike": 0.5},
}
VARIANTS: dict[str, dict[str, Any]] = {
    "plain BN": {"method": "fast"},
    "gated": {"method": "gbn-fast", "tied_share": 0.7},
}


def survives_quick(
    model: keras.Model, x: np.ndarray, y: np.ndarray, norm: str, radius: float
) -> np.ndarray:
    """That suite attacks gates too."""
    threat = gbn.ThreatModel(**{norm: radius})
    return gbn.evaluate(model, x, y, threat, "quick", batch_size=64).survives[norm]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    for flag in ("--size", "--epochs", "--validated"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--images", type=int, default=10_000, help="the most to train on")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=Path("runs/photo-gates.json"))
    arguments = parser.parse_args()
    results = Results(arguments.results)
    shared = SHARED_KEYS | {
        "data": arguments.data,
        "image_size": arguments.size,
        "epochs": arguments.epochs,
        "train_examples": arguments.images,
    }
    for seed in arguments.seeds:
        for variant, own in VARIANTS.items():
            name = f"{Path(arguments.data).stem}/{variant}/{seed}"
            keys = shared | own | {"seed": seed}
            results.get(name, trial, keys, arguments.validated, survives_quick)
    print(photo_gates(results.known), end="")


if __name__ == "__main__":
    main()
