"""One network as ONNX, Keras and PyTorch: the same attacks should give the same figure, as fast.

The file is VNN-COMP 2021's ResNet-2B for CIFAR-10, with 69.25% clean and 54.82% under PGD.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch.nn import functional

import gbn_keras as gbn

# isort: split
import keras
from keras import layers

from benchmarks.models import test_images

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
Weights = dict[str, np.ndarray]


def network(convolve: Any, dense: Any, relu: Any, flatten: Any, images: Any) -> Any:
    x = relu(convolve(images, "conv1", 2))
    inner = convolve(relu(convolve(x, "layer1.0.conv1", 2)), "layer1.0.conv2", 1)
    x = relu(inner + convolve(x, "layer1.0.shortcut.0", 2))
    x = relu(x + convolve(relu(convolve(x, "layer1.1.conv1", 1)), "layer1.1.conv2", 1))
    return dense(relu(dense(flatten(x), "linear1")), "linear2")


def in_keras(weights: Weights) -> keras.Model:
    def applied(layer: keras.Layer, x: Any, kernel: np.ndarray, name: str) -> Any:
        outputs = layer(x)
        layer.set_weights([kernel, weights[f"{name}.bias"]])
        return outputs

    def convolve(x: Any, name: str, stride: int) -> Any:
        kernel = weights[f"{name}.weight"].transpose(2, 3, 1, 0)
        padded = layers.ZeroPadding2D(len(kernel) // 2)(x)
        return applied(layers.Conv2D(kernel.shape[-1], len(kernel), stride), padded, kernel, name)

    def dense(x: Any, name: str) -> Any:
        kernel = weights[f"{name}.weight"].T
        return applied(layers.Dense(kernel.shape[1]), x, kernel, name)

    def flatten(x: Any) -> Any:
        return layers.Flatten()(layers.Permute((3, 1, 2))(x))

    images = keras.Input((32, 32, 3))
    return keras.Model(images, network(convolve, dense, keras.ops.relu, flatten, images))


class InTorch(torch.nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weights = {name: torch.tensor(each) for name, each in weights.items()}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        def convolve(x: torch.Tensor, name: str, stride: int) -> torch.Tensor:
            kernel, bias = (self.weights[f"{name}.{part}"] for part in ("weight", "bias"))
            return functional.conv2d(x, kernel, bias, stride, kernel.shape[-1] // 2)

        def dense(x: torch.Tensor, name: str) -> torch.Tensor:
            return functional.linear(
                x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
            )

        return network(convolve, dense, torch.relu, torch.nn.Flatten(), images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="resnet_2b.onnx")
    parser.add_argument("--cifar10", required=True, metavar="NPZ")
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--suite", default="pgd")
    arguments = parser.parse_args()
    initializers = onnx.load(arguments.file).graph.initializer
    weights = {each.name: numpy_helper.to_array(each) for each in initializers}
    data, threat = test_images(arguments.cifar10, arguments.examples), gbn.ThreatModel(linf=2 / 255)
    # The attacks' own steps are compiled once in a process, and no form should pay for that.
    gbn.evaluate(in_keras(weights), data[0][:256], data[1][:256], threat, arguments.suite)
    rows = {}
    forms = {"keras": in_keras(weights), "onnx": arguments.file, "torch": InTorch(weights)}
    for name, model in forms.items():
        began = time.perf_counter()
        report = gbn.evaluate(gbn.wrap(model, mean=MEAN, std=STD), *data, threat, arguments.suite)
        seconds = round(time.perf_counter() - began, 1)
        rows[name] = {"clean": report.clean, "attacked": report.union, "seconds": seconds}
    print(json.dumps({"suite": arguments.suite, "examples": len(data[1]), **rows}, indent=1))


if __name__ == "__main__":
    main()
