"""Why the paper's FC gate dies: its units that still fire, early in training a LeNet on MNIST.

Attacks take 5 long steps in place of the paper's 50 to 100.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import gbn_keras as gbn

# isort: split
import keras

from benchmarks.measurements import Results
from benchmarks.models import PAPER_THREAT
from gbn_keras.layers.inspection import gated_layers
from training.data import load_data

STEPS, BATCH, PROBES = (60, 300, 900), 64, 500
METHOD = gbn.methods.GBN(steps=5, step_sizes={"l1": 4.0, "l2": 0.8, "linf": 0.1}, sphere_start=True)
TRIALS = {
    "Glorot, rate 0.1": (False, 0.1),
    "PyTorch's, rate 0.1": (True, 0.1),
    "PyTorch's, rate 0.01": (True, 0.01),
}


def trial(train: Any, as_pytorch: bool, rate: float) -> dict[int, dict[str, float]]:
    keras.utils.set_random_seed(0)
    classifier = gbn.models.lenet((28, 28, 1), 10, gates="paper")
    if as_pytorch:
        gbn.models.initialize_as_pytorch(classifier)
    layer, probes = gated_layers(classifier)[1], train.images(slice(-PROBES, None))
    before_gate = keras.Model(classifier.input, layer.input)
    model = gbn.AdversarialModel(classifier, PAPER_THREAT, METHOD, seed=0)
    model.compile(keras.optimizers.SGD(rate, momentum=0.8))
    assert layer.gate is not None
    hidden, found = layer.gate.layers[1], {}
    for first, last in zip((0, *STEPS), STEPS, strict=False):
        rows = slice(first * BATCH, last * BATCH)
        model.fit(train.images(rows), train.labels[rows], BATCH, verbose=0)
        features = np.reshape(before_gate(probes), (PROBES, -1))
        found[last] = {
            "alive": int(np.any(hidden(features), axis=0).sum()),
            "squared_mean": float(np.square(features.mean(0)).sum()),
            "variance": float(features.var(0).sum()),
            "gate_accuracy": float(model.gate_accuracies[1]),
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist", help="all of MNIST, in any form of --data")
    parser.add_argument("--results", type=Path, metavar="JSON", help="keeps and resumes them")
    arguments = parser.parse_args()
    results, train = Results(arguments.results), load_data(arguments.data).train
    for name, settings in TRIALS.items():
        print(name, results.get(name, trial, train, *settings))


if __name__ == "__main__":
    main()
