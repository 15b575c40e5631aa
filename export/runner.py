"""A model in any of its forms, behind one `predict`."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from export.commands import UsageError
from export.metadata import Metadata

Kind = Literal["keras", "saved_model", "onnx"]
ImageShape = tuple[int | None, int | None, int | None]
Predict = Callable[[np.ndarray], np.ndarray]

BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """An opened model.

    Attributes:
        kind: The form that it was stored in.
        path: The file or SavedModel folder. For a run folder, its `model.keras`.
        metadata: What was stored with it; empty for other people's exports.
        image_shape: `(height, width, channels)`, with `None` where any size will do.
        predict: From any number of images, float in [0, 1] or uint8, to the model's float32
            outputs. These are probabilities if the stored model ends in a softmax or sigmoid.
        function: The Keras model; a SavedModel's differentiable function; `None` for ONNX.
    """

    kind: Kind
    path: Path
    metadata: Metadata
    image_shape: ImageShape
    predict: Predict
    function: Any = None


def checked_image_shape(name: object, inputs: Sequence[tuple[Sequence[Any], str]]) -> ImageShape:
    """The image shape of a model whose `inputs` have these shapes and dtypes."""
    if len(inputs) != 1:
        raise UsageError(f"{name} has {len(inputs)} inputs. Use a model that takes images alone.")
    shape, dtype = inputs[0]
    sizes = tuple(size if isinstance(size, int) and size > 0 else None for size in shape)
    is_channels_first = len(sizes) == 4 and sizes[1] in (1, 3) and sizes[3] not in (1, 2, 3, 4)
    if len(sizes) != 4 or is_channels_first:
        raise UsageError(
            f"{name} takes inputs of shape {sizes}, and images here are (batch, height, width, "
            "channels). Put a Reshape or Permute layer in front of it."
        )
    if "float" not in dtype:
        raise UsageError(
            f"{name} takes {dtype} inputs, and images here are float in [0, 1]. "
            "Give it a float32 input, followed by a Rescaling layer if it needs one."
        )
    return sizes[1], sizes[2], sizes[3]


def in_batches(run: Callable[[np.ndarray], Any], shape: ImageShape, batch_size: Any) -> Predict:
    """Makes `run` take any number of images. `batch_size` is an integer if `run` demands one."""
    is_fixed = isinstance(batch_size, int) and batch_size > 0
    step = batch_size if is_fixed else BATCH_SIZE

    def predict_batch(images: np.ndarray) -> np.ndarray:
        batch = np.zeros((step if is_fixed else max(len(images), 1), *images.shape[1:]), np.float32)
        batch[: len(images)] = images / np.float32(255) if images.dtype == np.uint8 else images
        return np.asarray(run(batch), np.float32)[: len(images)]

    def predict(images: np.ndarray) -> np.ndarray:
        images = np.asarray(images)
        pairs = zip(shape, images.shape[1:], strict=False)
        if images.ndim != 4 or any(wanted not in (None, given) for wanted, given in pairs):
            raise UsageError(
                f"The model takes a batch of images of shape {shape}; got an array of shape "
                f"{images.shape}. Use images of the model's size and channels."
            )
        starts = range(0, max(len(images), 1), step)
        return np.concatenate([predict_batch(images[start : start + step]) for start in starts])

    return predict


def logits_name(name: object, outputs: Sequence[str]) -> str:
    """Which of an exported model's outputs to read."""
    if "logits" in outputs:
        return "logits"
    if len(outputs) != 1:
        raise UsageError(
            f"{name} has the outputs {', '.join(outputs)}. "
            'Export it with one output, or name one of them "logits".'
        )
    return outputs[0]


def brief(error: BaseException) -> str:
    """One line of another library's message, which may run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Keras puts the cause after its own heading, in bold.
    causes = [
        line.replace("\x1b[1m", "").replace("\x1b[0m", "") for line in lines if "\x1b" in line
    ]
    return [*causes, *lines, type(error).__name__][0][:200].rstrip(".")
