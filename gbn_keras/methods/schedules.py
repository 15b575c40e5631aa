"""Factors for the learning rate."""

import itertools
import math
from collections.abc import Callable, Sequence

from keras import ops

from gbn_core.errors import InputError, require_choice
from gbn_keras.backend import Tensor

# From the share of training that is done.
SCHEDULES: dict[str, Callable[[Tensor], Tensor]] = {
    "constant": ops.ones_like,
    "one-cycle": lambda done: ops.minimum(done / 0.3, (1 - done) / 0.7),
    "cosine": lambda done: (1 + ops.cos(math.pi * done)) / 2,
    "thirds": lambda done: ops.power(0.1, ops.minimum(ops.floor(3 * done), 2.0)),
    # Its drops depend on validation, so they are made between epochs.
    "plateau": ops.ones_like,
}

# A name, or `(epoch, factor)` points that straight lines join.
Schedule = str | Sequence[Sequence[float]]


def check_schedule(schedule: Schedule) -> None:
    if isinstance(schedule, str):
        require_choice("schedule", schedule, SCHEDULES)
        return
    try:
        epochs, factors = zip(*schedule, strict=True)
        is_sound = list(epochs) == sorted(epochs)
        is_sound &= all(0 <= each < math.inf for each in (*epochs, *factors))
    except (TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise InputError(
            "`schedule` must be a name, or [epoch, factor] points in order, such as "
            f"[[0, 0], [6, 1], [15, 0]]; got {schedule!r}."
        )


def rate_factor(schedule: Schedule, epochs_done: Tensor, epochs: Tensor) -> Tensor:
    if isinstance(schedule, str):
        return SCHEDULES[schedule](ops.minimum(epochs_done / ops.maximum(epochs, 1.0), 1.0))
    factor = schedule[0][1] * ops.ones_like(epochs_done)
    for (begin, before), (end, after) in itertools.pairwise(schedule):
        factor += (after - before) * ops.clip((epochs_done - begin) / max(end - begin, 1e-9), 0, 1)
    return factor
