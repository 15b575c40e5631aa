"""Extreme norms adversarial training (Croce and Hein, 2022)."""

from dataclasses import dataclass

import keras
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks.losses import margin
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.memory import Memory
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class EAT(Method):
    """Attacks each batch in l1 or linf, drawn in proportion to their robust error so far.

    A threat without those two uses its first and last norm.

    Args:
        recount: Whether the errors are counted anew in each epoch. Its authors count on.
    """

    attack: str = "apgd"
    recount: bool = True

    def make_memory(self, classifier: keras.Model) -> Memory:
        return ErrorCounts(self.recount)

    def examples(self, step: Step) -> dict[str, Examples]:
        first, last = step.threat.norms[0], step.threat.norms[-1]
        errors, seen = step.memory.errors, step.memory.seen
        rates = ops.add(errors, 1.0) / ops.add(seen, 1.0)
        is_first = step.uniform() * ops.sum(rates) < rates[0]
        images = ops.cond(is_first, lambda: step.attack(first), lambda: step.attack(last))

        is_wrong = ops.cast(margin(step.logits(images), step.labels) > 0, "float32")
        drawn = ops.cast(ops.stack([is_first, ops.logical_not(is_first)]), "float32")
        errors.assign_add(backend.sum_over_replicas(drawn * ops.sum(is_wrong)))
        seen.assign_add(backend.sum_over_replicas(drawn * ops.sum(ops.ones_like(is_wrong))))
        return {"extreme": Examples(images)}


class ErrorCounts(Memory):
    def __init__(self, recount: bool) -> None:
        super().__init__()
        self.recount = recount
        self.errors, self.seen = self.add_state((2,)), self.add_state((2,))

    def begin_epoch(self) -> None:
        for counts in (self.errors, self.seen) if self.recount else ():
            counts.assign(ops.zeros(2))
