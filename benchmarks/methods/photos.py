"""Gates against plain BN on photos, at the same steps, on held-out training images.

    python -m benchmarks.methods.photos flowers/ --size 48 --epochs 5 --validated 200

It decides the automatic method, so it reads no test image. Each seed holds out other images.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras

from benchmarks.manual.tables import photo_gates
from benchmarks.measurements import Results
from gbn_keras.choosing.run import ADAM
from training.data import Split, hold_out, load_data, stratified_sample
from training.data.batches import batches
from training.runs.precision import fastest_precision, in_precision

BATCH = 64
SHARED_OPTIONS: dict[str, Any] = {"schedule": "one-cycle", "l1_steps": 1, "highest_spike": 0.5}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "plain BN": ("fast", {}),
    "gated": ("gbn-fast", {"tied_share": 0.7}),
}


def trained(variant: str, train: Split, classes: int, epochs: int, seed: int) -> keras.Model:
    name, options = VARIANTS[variant]
    method = gbn.methods.METHODS[name](**SHARED_OPTIONS, **options)
    keras.utils.set_random_seed(seed)
    shape = train.image_shape
    model = gbn.models.backbone("resnet18", shape, classes, method.normalization, stages=3)
    whole = train.take(slice(len(train) - len(train) % BATCH))
    stream = (
        batch
        for epoch in range(epochs)
        for batch in batches(whole, BATCH, seed=seed, epoch=epoch, crop=shape[0] // 8, flip=True)
    )
    trained_copy = in_precision(model, fastest_precision(model, []))
    trainer = gbn.AdversarialModel(trained_copy, gbn.ThreatModel.for_images(shape), method)
    trainer.compile(keras.optimizers.Adam(**ADAM["photos"]))
    # Validation data that is never due spares the check for a collapse.
    unused = train.images(slice(2)), train.labels[:2]
    options = {"validation_data": unused, "validation_freq": epochs + 1, "verbose": 0}
    trainer.fit(stream, epochs=epochs, steps_per_epoch=len(whole) // BATCH, **options)
    return model


def evaluated(model: keras.Model, held: Split) -> dict[str, float]:
    """By `quick`, which attacks gates too. At these radii, l2 hardly adds to linf and l1."""
    x, y = held.images(slice(None)), held.labels
    robust = model.predict(x, BATCH, verbose=0).argmax(1) == y
    figures, radii = {"clean": float(robust.mean())}, gbn.ThreatModel.for_images(x.shape[1:]).radii
    for norm in ("linf", "l1"):
        threat = gbn.ThreatModel(**{norm: radii[norm]})
        report = gbn.evaluate(model, x[robust], y[robust], threat, "quick", batch_size=BATCH)
        robust[robust] = report.survives[norm]
    return figures | {"union": float(robust.mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    for flag in ("--size", "--epochs", "--validated"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--images", type=int, default=10_000, help="the most to train on")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=Path("runs/photo-gates.json"))
    arguments = parser.parse_args()
    data = load_data(arguments.data, (arguments.size,) * 2, resize="stretch")
    results = Results(arguments.results)

    def run(variant: str, seed: int) -> dict[str, float]:
        rest, held = hold_out(data.train, arguments.validated, seed)
        train, began = stratified_sample(rest, arguments.images, seed), time.process_time()
        model = trained(variant, train, len(data.class_names), arguments.epochs, seed)
        seconds = round(time.process_time() - began)
        return evaluated(model, held) | {"seconds": seconds}

    for seed in arguments.seeds:
        for variant in VARIANTS:
            key = f"{Path(arguments.data).stem}/{variant}/{seed}"
            results.get(key, run, variant, seed)
    print(photo_gates(results.known), end="")


if __name__ == "__main__":
    main()
