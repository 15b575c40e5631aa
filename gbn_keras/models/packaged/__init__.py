"""Trained models that come with the package. Each has its model card beside it."""

from pathlib import Path

import keras

from gbn_keras.errors import require_choice

NAMES = ("mnist",)


def pretrained(name: str) -> keras.Model:
    """A new copy of a trained classifier. It needs no download.

    `"mnist"` takes 28x28x1 digits, light on dark, and was trained against l1 10, l2 2 and linf 0.3.
    """
    return keras.saving.load_model(model_file(name), compile=False)


def model_file(name: str) -> Path:
    require_choice("A pretrained model's name", name, NAMES)
    return Path(__file__).with_name(f"{name}.keras")
