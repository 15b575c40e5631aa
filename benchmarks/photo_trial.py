"""One short training on photos, judged on held-out training images. It reads no test image.

    python -m benchmarks.photo_trial flowers/ fast size=48 epochs=12 noise=2.0

Settings that `DEFAULTS` lacks are the method's. Each trial adds a line to the results file.
"""

import argparse
import ast
import json
from pathlib import Path
from typing import Any

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras
import numpy as np

from benchmarks.ncat import NuclearFast
from gbn_keras.layers.inspection import gated_layers
from training.data import hold_out, load_data, stratified_sample
from training.data.batches import batches

METHODS: dict[str, Any] = {**gbn.methods.METHODS, "ncat": NuclearFast}
DEFAULTS: dict[str, Any] = {
    "size": 64,
    "stages": 3,
    "epochs": 7,
    "images": 2400,
    "learning_rate": 0.001,
    "weight_decay": 0.05,
    "gated_layers": None,
}
JUDGED, ATTACK_STEPS = 300, 12


def survivors(classifier: keras.Model, x: np.ndarray, y: np.ndarray, *ball: Any) -> np.ndarray:
    attacks = [gbn.attacks.APGD(*ball, steps=ATTACK_STEPS, random_start=False, shrink=False)]
    if gated_layers(classifier):
        attacks.append(gbn.attacks.Steering(*ball, steps=ATTACK_STEPS, shrink=False))
    alive = np.asarray(classifier(x)).argmax(1) == y
    for attack in attacks:
        if alive.any():
            found = attack(classifier, x[alive], y[alive])
            alive[alive] = np.asarray(classifier(found)).argmax(1) == y[alive]
    return alive


def trial(source: str, name: str, changes: dict[str, Any]) -> dict[str, Any]:
    settings = DEFAULTS | changes
    options = {key: value for key, value in changes.items() if key not in DEFAULTS}
    method = METHODS[name](schedule="one-cycle", **options)
    data = load_data(source, (settings["size"],) * 2)
    train, held = hold_out(data.train, min(JUDGED, len(data.train) // 4), seed=0)
    train = stratified_sample(train, settings["images"], seed=0)

    keras.utils.set_random_seed(0)
    classifier = gbn.models.backbone(
        "resnet18",
        data.image_shape,
        len(data.class_names),
        method.normalization,
        gated_layers=settings["gated_layers"],
        stages=settings["stages"],
    )
    threat = gbn.ThreatModel.for_images(data.image_shape)
    model = gbn.AdversarialModel(classifier, threat, method, seed=0)
    model.compile(
        keras.optimizers.Adam(settings["learning_rate"], weight_decay=settings["weight_decay"])
    )
    epochs = (
        batch
        for epoch in range(settings["epochs"])
        for batch in batches(train, 64, seed=0, epoch=epoch, crop=settings["size"] // 8, flip=True)
    )
    steps = -(-len(train) // 64)
    x, y = held.images(slice(None)), held.labels
    model.fit(
        epochs,
        epochs=settings["epochs"],
        steps_per_epoch=steps,
        validation_data=(x[:8], y[:8]),
        validation_freq=settings["epochs"] + 1,
        verbose=0,
    )
    alive = {norm: survivors(classifier, x, y, norm, threat.radii[norm]) for norm in ("l1", "linf")}
    figures = {
        "clean": np.asarray(classifier(x)).argmax(1) == y,
        **alive,
        "union": alive["l1"] & alive["linf"],
    }
    return {
        "data": Path(source).stem,
        "method": name,
        "changes": changes,
        **{key: round(float(values.mean()), 3) for key, values in figures.items()},
        "gates": [round(share, 3) for share in model.gate_accuracies],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/photo-trials.jsonl"))
    arguments = parser.parse_args()
    pairs = (change.split("=", 1) for change in arguments.changes)
    changes = {key: ast.literal_eval(value) for key, value in pairs}
    line = json.dumps(trial(arguments.data, arguments.method, changes))
    print(line)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with arguments.out.open("a") as results:
        results.write(line + "\n")


if __name__ == "__main__":
    main()
