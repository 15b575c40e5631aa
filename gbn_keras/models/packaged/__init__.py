"""Trained models that come with the package. Each has its model card beside it."""

import keras

from gbn_core.locating import pretrained_file


def pretrained(name: str) -> keras.Model:
    """A new copy of a trained classifier. It needs no download.

    `"mnist"` takes 28x28x1 digits, light on dark, and was trained against l1 10, l2 2 and linf 0.3.
    `"cifar10"` takes 32x32x3 photos, and is meant for the usual radii of CIFAR-10: l1 12, l2 0.5
    and linf 8/255. Its training started from `"tiny-imagenet"`.
    `"tiny-imagenet"` takes 64x64x3 photos, and was trained against l1 24.1, l2 0.522 and linf
    4/255. Its data is for research only.
    """
    return keras.saving.load_model(pretrained_file(name), compile=False)
