"""Finds and reads a backbone's weights, in the form that timm publishes them."""

import os
from pathlib import Path

import numpy as np

from gbn_core.errors import InputError
from gbn_core.names import ROBUST_WEIGHTS

REPOSITORIES = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
_FILE = "model.safetensors"


class WeightsUnavailable(InputError):
    """ImageNet's weights are neither on this machine nor within reach."""


def weights_file(name: str, weights: str | os.PathLike[str]) -> Path:
    """The file that `weights` names. `"imagenet"` is downloaded once, and then works offline."""
    if weights != "imagenet":
        if not isinstance(weights, str | os.PathLike) or not Path(weights).expanduser().is_file():
            raise InputError(
                f'`weights` must be "imagenet", "{ROBUST_WEIGHTS}", a .safetensors file or None; '
                f"there is no file {weights}."
            )
        return Path(weights).expanduser()
    import huggingface_hub

    repository = REPOSITORIES[name]
    # The download would ask the hub for a newer file, and wait for a network that is down.
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, _FILE), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _FILE))
    except Exception as error:  # The hub's HTTP client, and so its errors, change by release.
        raise WeightsUnavailable(
            f"Cannot download the ImageNet weights of {name} ({type(error).__name__}). On a "
            f"machine with a network, get https://huggingface.co/{repository}/resolve/main/{_FILE} "
            'and name that file with `--weights FILE` (weights="FILE" in Python). Or train from '
            "nothing, which is less accurate, with `--weights none` (weights=None). For resnet18, "
            f"`--weights {ROBUST_WEIGHTS}` needs no download either."
        ) from error


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """By PyTorch's names, with kernels in Keras's layout."""
    import safetensors.numpy

    try:
        arrays = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise InputError(
            f"{path} is damaged or is not a .safetensors file ({error}). Download it again."
        ) from error
    axes = {4: (2, 3, 1, 0), 2: (1, 0)}
    return {
        name: array.astype("float32").transpose(axes.get(array.ndim))
        for name, array in arrays.items()
    }
