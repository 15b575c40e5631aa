"""Adam's update as a pure function, for whatever optimises an input inside a graph."""

from typing import NamedTuple

from keras import ops

from gbn_keras.backend import Tensor


class Adam(NamedTuple):
    mean: Tensor
    mean_square: Tensor
    count: Tensor  # (batch, 1)


def fresh_adam(like: Tensor) -> Adam:
    return Adam(ops.zeros_like(like), ops.zeros_like(like), ops.zeros_like(like[:, :1]))


def adam_direction(adam: Adam, gradient: Tensor, epsilon: float = 1e-18) -> tuple[Tensor, Adam]:
    """The step for a learning rate of 1, along the gradient; and the next state."""
    adam = Adam(
        0.9 * adam.mean + 0.1 * gradient,
        0.999 * adam.mean_square + 0.001 * ops.square(gradient),
        adam.count + 1,
    )
    spread = ops.sqrt(adam.mean_square / (1 - 0.999**adam.count))
    return adam.mean / (1 - 0.9**adam.count) / (spread + epsilon), adam
