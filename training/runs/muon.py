"""Muon (Jordan et al., 2024) for convolutions. Keras's own class leaves them to Adam."""

import math

import keras
from keras import ops

from gbn_keras.backend import Tensor
from gbn_keras.backend.private import momentum_of

# Five rounds of this odd polynomial take singular values from 0.002 up to between 0.68 and 1.21.
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.775, 2.0315), 5
# About that of Adam's steps, so that one learning rate and decay serve both (Liu et al., 2025).
ROOT_MEAN_SQUARE = 0.2


class Muon(keras.optimizers.Adam):
    """A convolution steps along its orthogonalized Nesterov momentum. Other weights follow Adam."""

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        if len(variable.shape) != 4:
            super().update_step(gradient, variable, learning_rate)
            return
        stored = momentum_of(self, variable)
        momentum = ops.add(ops.multiply(stored, self.beta_1), gradient)
        self.assign(stored, momentum)
        filters = ops.reshape(gradient + self.beta_1 * momentum, (-1, variable.shape[-1]))
        length = learning_rate * ROOT_MEAN_SQUARE * math.sqrt(max(filters.shape))
        self.assign_sub(variable, ops.reshape(length * _orthogonalized(filters), variable.shape))


def _orthogonalized(matrix: Tensor) -> Tensor:
    """The rounds work on the Gram matrix, which for a 3x3 kernel is a ninth of the size."""
    matrix = matrix / (ops.norm(matrix) + 1e-12)
    gram = ops.matmul(ops.transpose(matrix), matrix)
    product = identity = ops.eye(matrix.shape[1], dtype=matrix.dtype)
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(ROUNDS):
        factor = linear * identity + cubic * gram + quintic * ops.matmul(gram, gram)
        product = ops.matmul(product, factor)
        gram = ops.matmul(ops.matmul(factor, gram), factor)
    return ops.matmul(matrix, product)
