"""Checks the data given to `fit` and `evaluate`, and shuffles arrays anew each epoch."""

import inspect
import itertools
from typing import Any

import keras
import numpy as np

from gbn_core.errors import InputError
from gbn_keras.choosing.balance import balanced_order
from gbn_keras.fitting.objective import only_item


class ShuffledArrays(keras.utils.PyDataset):
    """Batches of equally long arrays. Keras's own order can repeat in every epoch.

    Given each row's class in `balanced_by`, an epoch draws the classes equally often.
    """

    def __init__(
        self,
        arrays: tuple[np.ndarray, ...],
        batch_size: int,
        seed: list[int] | None,
        balanced_by: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        self.arrays, self.batch_size, self.balanced_by = arrays, batch_size, balanced_by
        self.random = None if seed is None else np.random.default_rng(seed)
        self.order = np.arange(len(arrays[0]))

    def on_epoch_begin(self) -> None:
        if self.random is not None and self.balanced_by is not None:
            self.order = balanced_order(self.balanced_by, self.random)
        elif self.random is not None:
            self.order = self.random.permutation(len(self.order))

    def __len__(self) -> int:
        return -(-len(self.order) // self.batch_size)

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        rows = self.order[index * self.batch_size : (index + 1) * self.batch_size]
        return tuple(array[rows] for array in self.arrays)


def is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray | list) or keras.ops.is_tensor(data)


def unnamed(data: Any, subject: str) -> Any:
    """The one array in a dict or list, as Keras takes them for a model's inputs and outputs."""
    is_listed = isinstance(data, list | tuple) and len(data) == 1
    # A list of one image, or of one label, is a batch.
    is_batch = is_listed and np.ndim(data[0]) in ((0, 3) if subject == "input" else (0,))
    return (
        only_item(data, subject) if isinstance(data, dict) or (is_listed and not is_batch) else data
    )


def peek(data: Any) -> tuple[tuple[Any, Any] | None, Any]:
    """The first images and labels of a data set of a known kind, and the data set, still whole."""
    if isinstance(data, keras.utils.PyDataset):
        batch = data[0]
    elif hasattr(data, "as_numpy_iterator"):
        batch = next(data.as_numpy_iterator(), None)
    elif inspect.isgenerator(data):
        batch = next(data, None)
        data = (each for each in itertools.chain([batch], data))
    else:
        return None, data
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError("The data set must yield batches of (images, labels), and at least one.")
    return (batch[0], batch[1]), data


def spread_sample(arrays: tuple[Any, ...], most: int) -> tuple[np.ndarray, ...]:
    """Evenly spaced rows, since arrays may be sorted by class."""
    interval = -(-len(arrays[0]) // most)
    return tuple(keras.ops.convert_to_numpy(array[::interval]) for array in arrays)
