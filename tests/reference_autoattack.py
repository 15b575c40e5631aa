"""Runs `pyautoattack`, the reference AutoAttack, on a PyTorch port of a Keras model."""

import logging
from typing import Any

import keras
import numpy as np
import torch
from keras import layers
from pyautoattack import AutoAttack
from torch import nn

_NORM_NAMES = {"l1": "L1", "l2": "L2", "linf": "Linf"}


class _Affine(nn.Module):
    def __init__(self, scale: np.ndarray, shift: np.ndarray) -> None:
        super().__init__()
        self.scale = nn.Parameter(_tensor(scale).reshape(1, -1, 1, 1))
        self.shift = nn.Parameter(_tensor(shift).reshape(1, -1, 1, 1))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features * self.scale + self.shift


class _FlattenChannelsLast(nn.Module):
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features.permute(0, 2, 3, 1).flatten(1)


def _tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(values, "float32"))


def _channels_first(images: np.ndarray) -> torch.Tensor:
    return _tensor(images.transpose(0, 3, 1, 2)).contiguous()


def _modules(layer: keras.Layer) -> list[nn.Module]:
    module: Any
    match layer:
        case layers.InputLayer():
            return []
        case layers.Conv2D(padding="valid"):
            kernel = layer.kernel.numpy().transpose(3, 2, 0, 1)
            module = nn.Conv2d(kernel.shape[1], len(kernel), layer.kernel_size, layer.strides)
        case layers.Dense():
            kernel = layer.kernel.numpy().T
            module = nn.Linear(kernel.shape[1], len(kernel))
        case layers.ZeroPadding2D():
            return [nn.ZeroPad2d((*layer.padding[1], *layer.padding[0]))]
        case layers.MaxPooling2D():
            return [nn.MaxPool2d(layer.pool_size, layer.strides)]
        case layers.ReLU():
            return [nn.ReLU()]
        case layers.Flatten():
            return [_FlattenChannelsLast()]
        case layers.Normalization():
            scale = 1 / np.sqrt(layer.variance)
            return [_Affine(scale, -scale * np.array(layer.mean))]
        case _:
            raise ValueError(f"No PyTorch port for the layer {layer.name}.")
    module.weight.data, module.bias.data = _tensor(kernel).contiguous(), _tensor(layer.bias.numpy())
    return [module, nn.ReLU()] if layer.activation is keras.activations.relu else [module]


def torch_port(model: keras.Model) -> nn.Module:
    """For a chain of stock layers. The port is channels first, and checked against the original."""
    port = nn.Sequential(*(module for layer in model.layers for module in _modules(layer)))
    port.eval().requires_grad_(False)
    images = np.random.default_rng(0).random((8, *model.input_shape[1:]), "float32")
    np.testing.assert_allclose(port(_channels_first(images)), model(images), atol=1e-3)
    return port


def robust_to_autoattack(
    port: nn.Module,
    images: np.ndarray,
    labels: np.ndarray,
    norm: str,
    radius: float,
    seed: int = 0,
    only: str | None = None,
    device: str = "cpu",
) -> np.ndarray:
    """Which images survive the standard version, or `only` one of its four attacks."""
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    attack = AutoAttack(
        port, norm=_NORM_NAMES[norm], eps=radius, seed=seed, version="standard", device=device
    )
    if only:
        attack.attacks_to_run = [only]
    classes = torch.from_numpy(labels.astype("int64"))
    found, _ = attack.run_standard_evaluation(_channels_first(images), classes)
    return (port(found.to(device)).argmax(1).cpu() == classes).numpy()
