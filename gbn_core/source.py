"""A model as it was given, before anything is decided about its input and outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gbn_core.errors import InputError
from gbn_core.last_operation import LastOperation
from gbn_core.preprocessing import Preprocessing

Shape = tuple[int | None, ...]


class Source(ABC):
    """
    Attributes:
        name: For messages.
        input_shape: Of one input, if the model declares it.
        fixed_batch: The only batch size that it takes, if there is one.
        usually_channels_first: Its framework's habit; None if that has none.
        known_returns: What its file says that it returns.
        preprocessing: What its file implies, for use where the caller states none.
        takes_bytes: Whether its input is uint8. It is then given whole levels, as float32.
        quantizes_input: Whether it is given floats, and rounds them to its own 256 levels.
    """

    name = "The model"
    input_shape: Shape | None = None
    fixed_batch: int | None = None
    usually_channels_first: bool | None = False
    known_returns: str | None = None
    preprocessing = Preprocessing()
    takes_bytes = quantizes_input = False

    @abstractmethod
    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Every output by name, in inference mode, for a float32 batch in the model's own form."""

    def last_operation(self, inputs: np.ndarray, output: str) -> LastOperation:
        """How that output is computed, as far as the model shows it."""
        return "unknown"

    def declare(self, inputs: Sequence[tuple[Sequence[Any] | None, str]]) -> None:
        """Takes note of the shape and dtype of each of the model's inputs."""
        if len(inputs) != 1:
            raise InputError(
                f"{self.name} has {len(inputs)} inputs. It must take one input, the images."
            )
        [(shape, dtype)] = inputs
        if "uint8" in dtype:
            self.takes_bytes, self.preprocessing = True, Preprocessing(scale=255)
        elif "float" not in dtype:
            raise InputError(f"{self.name} takes {dtype} inputs. It must take floats or uint8.")
        if shape:
            sizes = [size if isinstance(size, int) and size > 0 else None for size in shape]
            self.fixed_batch, self.input_shape = sizes[0], tuple(sizes[1:])


def named_outputs(returned: Any, names: Sequence[str] = ()) -> dict[str, Any]:
    """The arrays or tensors in what a model returned. `names` are for the items of a list."""
    if isinstance(returned, Mapping):
        parts = dict(returned)
    elif isinstance(returned, list | tuple):
        names = getattr(returned, "_fields", names)
        is_named = len(set(names)) == len(returned)
        parts = dict(zip(names if is_named else range(len(returned)), returned, strict=True))
    else:
        return {(names or ["0"])[0]: returned} if hasattr(returned, "shape") else {}
    found: dict[str, Any] = {}
    for key, part in parts.items():
        inner = named_outputs(part)
        found |= {str(key) if len(inner) == 1 else f"{key}/{name}": inner[name] for name in inner}
    return found


def in_batches(
    function: Callable[..., np.ndarray], size: int, *arrays: np.ndarray, is_exact: bool = False
) -> np.ndarray:
    """`function` of the arrays, `size` rows at a time. `is_exact` fills the last batch up."""

    def of_batch(start: int) -> np.ndarray:
        batches = [array[start : start + size] for array in arrays]
        count = len(batches[0])
        if is_exact:
            batches = [np.resize(batch, (size, *batch.shape[1:])) for batch in batches]
        return function(*batches)[:count]

    return np.concatenate([of_batch(start) for start in range(0, len(arrays[0]), size)])
