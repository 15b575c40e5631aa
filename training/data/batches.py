"""One epoch of training batches, as a function of the seed."""

import collections
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from gbn_keras.choosing.balance import balanced_order
from training.data.split import Split

Batch = tuple[np.ndarray, np.ndarray]

_BATCHES_AHEAD = 4
# Of an erased rectangle, as in Random Erasing (Zhong et al., 2020).
_ERASED_AREA = (0.02, 0.33)
_LONGEST_ASPECT = 3.3


def batches(
    split: Split,
    batch_size: int,
    *,
    seed: int,
    epoch: int,
    start: int = 0,
    crop: int = 0,
    flip: bool = False,
    erase: float = 0.0,
    balance: bool = False,
) -> Iterator[Batch]:
    """Returns the epoch's (float32 images, int32 labels), from batch number `start` on.

    Order and augmentation depend on (seed, epoch, batch number) alone. The last batch may be
    short. `crop` pads each side with that many black pixels and crops back at a random place;
    `flip` mirrors half of the images left to right; `erase` is the share of them in which a random
    rectangle turns black; `balance` draws each class equally often.
    """
    shuffler = _generator(seed, epoch)
    order = balanced_order(split.labels, shuffler) if balance else shuffler.permutation(len(split))

    def load(number: int) -> Batch:
        indices = order[number * batch_size : (number + 1) * batch_size]
        random = _generator(seed, epoch, number)
        images = split.images(indices)
        if crop:
            images = _random_crop(images, crop, random)
        if flip:
            images = _random_flip(images, random)
        if erase:
            images = _random_erasing(images, erase, random)
        return images, split.labels[indices]

    return _prefetched(load, range(start, math.ceil(len(order) / batch_size)))


def _prefetched(load: Callable[[int], Batch], numbers: range) -> Iterator[Batch]:
    """`Executor.map` would load the whole epoch into memory at once."""
    pending: collections.deque[Future[Batch]] = collections.deque()
    with ThreadPoolExecutor(_BATCHES_AHEAD) as threads:
        for number in numbers:
            pending.append(threads.submit(load, number))
            if len(pending) > _BATCHES_AHEAD:
                yield pending.popleft().result()
        yield from (batch.result() for batch in pending)


def _generator(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


def _random_crop(images: np.ndarray, padding: int, random: np.random.Generator) -> np.ndarray:
    count, height, width, _ = images.shape
    padded = np.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    corners = random.integers(2 * padding + 1, size=(count, 2))
    return np.stack(
        [
            image[top : top + height, left : left + width]
            for image, (top, left) in zip(padded, corners, strict=True)
        ]
    )


def _random_flip(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    mirrored = random.random((len(images), 1, 1, 1)) < 0.5
    return np.where(mirrored, images[:, :, ::-1], images)


def _random_erasing(images: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    count, height, width, _ = images.shape
    area = random.uniform(*_ERASED_AREA, count) * (random.random(count) < share)
    aspect = _LONGEST_ASPECT ** random.uniform(-1, 1, count)
    rows = _random_span(np.sqrt(area * aspect), height, random)
    columns = _random_span(np.sqrt(area / aspect), width, random)
    return images * ~(rows[:, :, None, None] & columns[:, None, :, None])


def _random_span(shares: np.ndarray, side: int, random: np.random.Generator) -> np.ndarray:
    """For each share of the side, a mask of that many neighbouring pixels."""
    lengths = np.rint(np.minimum(shares, 1) * side).astype(int)[:, None]
    offsets = np.arange(side) - random.integers(side - lengths + 1)
    return (offsets >= 0) & (offsets < lengths)
