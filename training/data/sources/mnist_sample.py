"""The packaged sample: 10,000 of MNIST's training images, and its first 1,000 test images."""

from dataclasses import replace
from importlib import resources

from training.data.request import Request
from training.data.sources import npz
from training.data.split import Data


def accepts(request: Request) -> bool:
    return request.source == "mnist-sample"


def load(request: Request) -> Data:
    with resources.as_file(resources.files("training.data") / "mnist_sample.npz") as path:
        return npz.load(replace(request, source=str(path)))
