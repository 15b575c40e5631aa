"""One epoch of training batches, as a function of the seed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from gbn_core.errors import InputError
from gbn_keras.choosing.balance import balanced_order
from training.data.split import Split

_PARALLEL_BATCHES = 4
_PREFETCHED_BATCHES = 2


def batches(
    split: Split,
    batch_size: int,
    *,
    seed: int,
    epoch: int,
    start: int = 0,
    crop: int = 0,
    flip: bool = False,
    balance: bool = False,
) -> tf.data.Dataset:
    """Returns the epoch's (float32 images, int32 labels), from batch number `start` on.

    Order and augmentation depend on (seed, epoch, batch number) alone. The last batch may be
    short. `crop` pads each side with that many black pixels and crops back at a random place;
    `flip` mirrors half of the images left to right; `balance` draws each class equally often.
    """

    def load(number: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        random = _generator(seed, epoch, int(number))
        images = split.images(indices)
        if crop:
            images = _random_crop(images, crop, random)
        if flip:
            images = _random_flip(images, random)
        return images, split.labels[indices]

    def load_tensors(number: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        images, labels = tf.numpy_function(load, [number, indices], [tf.float32, tf.int32])
        return tf.ensure_shape(images, (None, *split.image_shape)), tf.ensure_shape(labels, [None])

    shuffler = _generator(seed, epoch)
    order = balanced_order(split.labels, shuffler) if balance else shuffler.permutation(len(split))
    options = tf.data.Options()
    # An epoch would end by waiting up to a minute for the tuner's thread to wake.
    options.autotune.enabled = False
    return (
        tf.data.Dataset.from_tensor_slices(order)
        .batch(batch_size)
        .enumerate()
        .skip(start)
        .map(load_tensors, num_parallel_calls=_PARALLEL_BATCHES, deterministic=True)
        .prefetch(_PREFETCHED_BATCHES)
        .with_options(options)
    )


@contextmanager
def reporting_bad_files() -> Iterator[None]:
    """Restores the `InputError` about a file, which tf.data wraps in an error of its own."""
    try:
        yield
    except tf.errors.OpError as error:
        if found := re.search(rf"{InputError.__name__}: (.+)", error.message):
            raise InputError(found[1]) from error
        raise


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
