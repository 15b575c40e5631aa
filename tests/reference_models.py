"""The models that tests and benchmarks attack: reference ones, or briefly trained stand-ins."""

import runpy
from pathlib import Path

import keras
import numpy as np
from keras import layers

import gbn_keras as gbn
from training.data import load_data

PAPER_THREAT = gbn.ThreatModel(l1=10, l2=2, linf=0.3)
# The radii at which `mnist_convex` and `cifar10_cnn_a` keep some images and lose others.
CONVEX_THREAT = gbn.ThreatModel(l1=4, l2=1, linf=0.15)
CNN_A_THREAT = gbn.ThreatModel(l1=6, l2=0.5, linf=2 / 255)


def first_test_images(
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
    model: keras.Model, threat: gbn.ThreatModel, method: str, examples: int = 10_000
) -> keras.Model:
    """Two epochs on the packaged digits, brought to the model's input shape."""
    height, width, channels = model.input_shape[1:]
    train = load_data("mnist-sample", (height, width), channels=channels).train
    settings = gbn.methods.METHODS[method](warmup_epochs=1, schedule="one-cycle")
    trainer = gbn.AdversarialModel(model, threat, settings, seed=0)
    trainer.compile(keras.optimizers.Adam(0.005))
    trainer.fit(train.images(slice(examples)), train.labels[:examples], 64, epochs=2, verbose=0)
    return model
