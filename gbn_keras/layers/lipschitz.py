"""Layers that can say how far they stretch a change. docs/certificates.md derives the bounds."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from scipy.fft import dct

from gbn_keras.backend import Tensor

GREY = 0.5
# Added to magnitudes, it covers all that is lost when tiny numbers are flushed to zero.
UNDERFLOW = 1e-20
# Photos have this much less detail in colour than in brightness.
_COLOUR_COARSENESS = 2.5


class Bounds(NamedTuple):
    """What a layer can do to a map of feature vectors.

    Attributes:
        l1: The most that it multiplies the sum, over the positions, of a change's lengths.
        l2: The most that it multiplies the length of the whole change.
        relative: Its float32 result is off by at most this times its input's length,
        absolute: plus this.
    """

    l1: float
    l2: float
    relative: float = 0.0
    absolute: float = 0.0


def rounding(operations: int) -> float:
    """The relative error that so many float32 operations can build up, in any order."""
    return operations / (2**24 - operations) if operations < 2**24 else math.inf


def stored(weight: keras.Variable) -> np.ndarray:
    return np.asarray(weight.numpy(), "float64")


def _spectral_norm(matrices: np.ndarray) -> float:
    return float(np.linalg.norm(matrices, 2, axis=(-2, -1)).max())


def _partial_sums(matrices: np.ndarray) -> float:
    """The most that the products with these matrices, added up, stretch while they are summed.

    In any order, a partial sum is at most the mean of |the whole sum| and the sum of |the terms|.
    """
    wholes = math.hypot(*map(_spectral_norm, matrices))
    return (wholes + _spectral_norm(np.abs(np.concatenate(matrices)))) / 2 + UNDERFLOW


class _Orthonormal(keras.constraints.Constraint):
    """Gives each matrix orthonormal columns, or rows if those are fewer."""

    def __call__(self, kernels: Tensor) -> Tensor:
        if kernels.shape[1] < kernels.shape[2]:
            return ops.swapaxes(self(ops.swapaxes(kernels, 1, 2)), 1, 2)
        basis, triangle = ops.qr(ops.convert_to_tensor(kernels))
        diagonal = ops.sum(triangle * ops.eye(triangle.shape[1], dtype=triangle.dtype), 1, True)
        return ops.where(diagonal < 0, -basis, basis)


class LipschitzLayer(keras.Layer):
    """`intended` holds its bounds as training keeps them. No proof relies on those."""

    intended = Bounds(1.0, 1.0)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})

    def bounds(self, shape: tuple[int, ...]) -> Bounds:
        """For inputs of `shape`, from the weights as they are now, in float64."""
        raise NotImplementedError

    def _add_matrices(self, count: int, rows: int, columns: int) -> None:
        def all_alike(shape: tuple[int, ...], dtype: Any = None) -> Tensor:
            return ops.stack([ops.cast(self._first_matrix(shape[1:]), dtype)] * count)

        shape = (count, rows, columns)
        self.kernel = self.add_weight(
            shape, all_alike, name="kernel", constraint=_Orthonormal(), autocast=False
        )

    def _first_matrix(self, shape: tuple[int, ...]) -> Tensor:
        return keras.initializers.Orthogonal()(shape)

    def _matrices(self, training: bool) -> Tensor:
        kernel = ops.convert_to_tensor(self.kernel)
        if training:
            # This leaves an orthonormal matrix as it is, and rids its gradient of the part that
            # the constraint would undo, which would otherwise set the size of Adam's steps.
            kernel = 1.5 * kernel - 0.5 * kernel @ (ops.swapaxes(kernel, 1, 2) @ kernel)
        return ops.cast(kernel, self.compute_dtype)


@keras.saving.register_keras_serializable("gbn_keras")
class Pixels(LipschitzLayer):
    """Clips images to [0, 1], centres them, pads them to `size` and averages `cell`s of pixels."""

    def __init__(self, size: Sequence[int], cell: Sequence[int] = (1, 1), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size, self.cell = tuple(size), tuple(cell)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"size": self.size, "cell": self.cell}

    @property
    def intended(self) -> Bounds:  # type: ignore[override]
        return Bounds(1 / math.prod(self.cell), math.prod(self.cell) ** -0.5)

    def call(self, images: Tensor) -> Tensor:
        pixels = ops.clip(images, 0.0, 1.0) - GREY
        gaps = [wanted - given for wanted, given in zip(self.size, images.shape[1:3], strict=True)]
        if any(gaps):
            pixels = ops.pad(
                pixels, [(0, 0), *((gap // 2, gap - gap // 2) for gap in gaps), (0, 0)]
            )
        if math.prod(self.cell) == 1:
            return pixels
        return ops.average_pool(pixels, self.cell, self.cell, data_format="channels_last")

    def bounds(self, shape: tuple[int, ...]) -> Bounds:
        longest = self.intended.l2 * GREY * math.sqrt(math.prod(shape))
        return self.intended._replace(absolute=rounding(math.prod(self.cell) + 2) * longest)


@keras.saving.register_keras_serializable("gbn_keras")
class Patches(LipschitzLayer):
    """Maps each patch of `size` positions to `width` features, and adds the patch's own bias.

    Patches do not overlap. With `averages`, each position of a patch has a matrix of its own, and
    their results are averaged, so that no single position can move the patch far.
    """

    def __init__(
        self, width: int, size: Sequence[int] = (1, 1), averages: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.width, self.size, self.averages = width, tuple(size), averages

    def get_config(self) -> dict[str, Any]:
        own = {"width": self.width, "size": self.size, "averages": self.averages}
        return super().get_config() | own

    @property
    def parts(self) -> int:
        return math.prod(self.size) if self.averages else 1

    @property
    def intended(self) -> Bounds:  # type: ignore[override]
        return Bounds(1 / self.parts, self.parts**-0.5)

    def build(self, input_shape: tuple[int, ...]) -> None:
        _, height, width, channels = input_shape
        if height % self.size[0] or width % self.size[1]:
            raise ValueError(f"Patches of {tuple(self.size)} do not tile {height}x{width}.")
        self._add_matrices(self.parts, math.prod(self.size) * channels // self.parts, self.width)
        self.input_spec = keras.InputSpec(shape=(None, height, width, channels))
        grid = (height // self.size[0], width // self.size[1])
        self.bias = self.add_weight((*grid, self.width), "zeros", name="bias")

    def call(self, features: Tensor, training: bool = False) -> Tensor:
        kernel = self._matrices(training)
        (rows, columns, _), (down, across) = self.bias.shape, self.size
        if down * across > 1:
            features = ops.reshape(features, (-1, down, columns, across, features.shape[-1]))
            features = ops.transpose(
                features, (1, 3, 0, 2, 4) if self.averages else (0, 2, 1, 3, 4)
            )
        if self.parts == 1:
            mapped = ops.reshape(features, (-1, kernel.shape[1])) @ kernel[0]
        else:
            mapped = ops.mean(ops.reshape(features, (self.parts, -1, kernel.shape[1])) @ kernel, 0)
        return ops.reshape(mapped, (-1, rows, columns, self.width)) + self.bias

    def bounds(self, shape: tuple[int, ...]) -> Bounds:
        kernel = stored(self.kernel) / self.parts
        whole = kernel.reshape(-1, self.width)
        # A compiler may join the parts' sums and their mean into one long sum.
        error = rounding(len(whole) + 4)
        return Bounds(
            l1=_spectral_norm(whole.reshape(math.prod(self.size), -1, self.width)),
            l2=_spectral_norm(whole),
            relative=error * _partial_sums(kernel),
            absolute=error * (float(np.linalg.norm(stored(self.bias))) + UNDERFLOW),
        )


@keras.saving.register_keras_serializable("gbn_keras")
class Filters(Patches):
    """The first `Patches`. No pixel can move a few smooth filters far, so they start as cosines.

    Its `l1` bound is for the l1 norm of a change, so only `Pixels` may come before it.
    """

    @property
    def intended(self) -> Bounds:  # type: ignore[override]
        kernel = ops.cast(self._matrices(training=True), "float32")
        # The loss sees this, and so teaches the filters to lean on no single pixel.
        longest = ops.sqrt(ops.max(ops.sum(ops.square(kernel), axis=2)))
        return super().intended._replace(l1=longest)

    def _first_matrix(self, shape: tuple[int, ...]) -> Tensor:
        sides = (*self.size, shape[0] // math.prod(self.size))
        cosines = functools.reduce(np.kron, (dct(np.eye(side), norm="ortho") for side in sides))
        down, across, colour = np.indices(sides).reshape(3, -1)
        frequencies = np.hypot(down, across) * np.where(colour, _COLOUR_COARSENESS, 1)
        return cosines[:, np.argsort(frequencies, kind="stable")[: self.width]]

    def bounds(self, shape: tuple[int, ...]) -> Bounds:
        longest = np.linalg.norm(stored(self.kernel), axis=2).max()
        return super().bounds(shape)._replace(l1=float(longest))


@keras.saving.register_keras_serializable("gbn_keras")
class Fold(LipschitzLayer):
    """`x - 2 relu(x W + b) W^T` at each position, which mirrors `x` in the planes it is beyond."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        channels = input_shape[-1]
        self.input_spec = keras.InputSpec(ndim=4, axes={-1: channels})
        self._add_matrices(1, channels, channels // 2)
        self.bias = self.add_weight((channels // 2,), "zeros", name="bias")

    def call(self, features: Tensor, training: bool = False) -> Tensor:
        kernel = self._matrices(training)[0]
        rows = ops.reshape(features, (-1, features.shape[-1]))
        beyond = ops.relu(rows @ kernel + self.bias)
        return ops.reshape(rows + beyond @ (-2 * ops.transpose(kernel)), (-1, *features.shape[1:]))

    def bounds(self, shape: tuple[int, ...]) -> Bounds:
        [kernel] = stored(self.kernel)
        norm, magnitude = _spectral_norm(kernel), _partial_sums(kernel[None])
        bias = float(np.linalg.norm(stored(self.bias))) * math.sqrt(math.prod(shape[:-1]))
        first, second = (rounding(terms + 2) for terms in kernel.shape)
        # The first product's error passes through the second, which adds one of its own.
        passed, added = first * 2 * (norm + second * magnitude), second * 2 * magnitude
        # The Jacobian is I - 2 W D W^T, with D diagonal and between 0 and 1.
        stretch = max(1.0, 2 * norm**2 - 1)
        return Bounds(
            l1=stretch,
            l2=stretch,
            relative=passed * magnitude + added * norm + second,
            absolute=(passed + added) * (bias + UNDERFLOW),
        )
