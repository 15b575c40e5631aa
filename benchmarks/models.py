"""The models that the benchmarks attack: reference ones, or briefly trained stand-ins."""

import runpy
from pathlib import Path

import keras
import numpy as np
from keras import layers

import gbn_keras as gbn
from training.data import load_data

PAPER_THREAT = gbn.ThreatModel(l1=10, l2=2, linf=0.3)


def test_images(
    source: str, count: int, shape: tuple[int, ...] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    size, channels = ((shape[0], shape[1]), shape[2]) if shape else (None, None)
    test = load_data(source, size, channels=channels, need_train=False).test
    return test.images(slice(count)), test.labels[:count]


def reference_model(folder: Path, name: str) -> keras.Model:
    if name == "gated_lenet":
        return runpy.run_path(str(folder / "gated_lenet.py"))["load"]()
    return keras.saving.load_model(folder / f"{name}.keras", compile=False)


def small_cnn(shape: tuple[int, ...]) -> keras.Model:
    """The shape of `mnist_convex` and `cifar10_cnn_a`."""
    return keras.Sequential(
        [
            keras.Input(shape),
            layers.ZeroPadding2D(1),
            layers.Conv2D(16, 4, 2, activation="relu"),
            layers.ZeroPadding2D(1),
            layers.Conv2D(32, 4, 2, activation="relu"),
            layers.Flatten(),
            layers.Dense(100, "relu"),
            layers.Dense(10),
        ]
    )


def briefly_trained(
    classifier: keras.Model, threat: gbn.ThreatModel, method: str, examples: int = 10_000
) -> keras.Model:
    """Two epochs on the packaged digits, brought to the classifier's input shape."""
    height, width, channels = classifier.input_shape[1:]
    train = load_data("mnist-sample", (height, width), channels=channels).train
    settings = gbn.methods.METHODS[method](warmup_epochs=1, schedule="one-cycle")
    model = gbn.AdversarialModel(classifier, threat, settings, seed=0)
    model.compile(keras.optimizers.Adam(0.005))
    model.fit(train.images(slice(examples)), train.labels[:examples], 64, epochs=2, verbose=0)
    return classifier
