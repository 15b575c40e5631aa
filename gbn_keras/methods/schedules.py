"""Factors for the learning rate, from the share of training that is done."""

import math
from collections.abc import Callable

from keras import ops

from gbn_keras.backend import Tensor

SCHEDULES: dict[str, Callable[[Tensor], Tensor]] = {
    "constant": ops.ones_like,
    "one-cycle": lambda done: ops.minimum(done / 0.3, (1 - done) / 0.7),
    "cosine": lambda done: (1 + ops.cos(math.pi * done)) / 2,
    "thirds": lambda done: ops.power(0.1, ops.minimum(ops.floor(3 * done), 2.0)),
    # Its drops depend on validation, so they are made between epochs.
    "plateau": ops.ones_like,
}
