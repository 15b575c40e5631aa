"""How well each gate names the domains of an epoch's training examples."""

from typing import Any

import numpy as np
from keras import ops

from gbn_core.migrations import load_older_part
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.methods.memory import Memory

# A gate this near to guessing is at chance.
CHANCE_MARGIN = 0.05
# A gate whose probabilities differ less than this within a batch ignores its input.
DEAD_SPREAD = 1e-4


class GateTally(Memory):
    """Counts for each gate, in the order in which the gates run."""

    def __init__(self, gates: int, domains: int) -> None:
        super().__init__()
        self.hits, self.seen = self.add_state((gates, domains)), self.add_state((domains,))
        self.spread = self.add_state((gates,))

    def load_own_variables(self, store: Any) -> None:
        if not load_older_part("gate_tally", self.variables, store):
            super().load_own_variables(store)

    def begin_epoch(self) -> None:
        for counts in (self.hits, self.seen, self.spread):
            counts.assign(np.zeros(counts.shape, "float32"))

    def count(self, domains: Tensor, gate_logits: list[Tensor]) -> None:
        logits = ops.stack(gate_logits)
        # A float16 overflow must not spoil the epoch's counts.
        logits = ops.where(ops.isfinite(logits), logits, 0.0)
        own = ops.one_hot(domains, self.seen.shape[0], dtype="float32")
        is_right = ops.equal(ops.cast(ops.argmax(logits, axis=-1), "int32"), domains)
        shares = ops.softmax(logits)
        spread = ops.sum(ops.abs(shares - shares[:, :1]), axis=(1, 2))
        self.hits.assign_add(backend.sum_over_replicas(ops.cast(is_right, "float32") @ own))
        self.seen.assign_add(backend.sum_over_replicas(ops.sum(own, axis=0)))
        self.spread.assign_add(backend.sum_over_replicas(spread))

    def accuracies(self) -> list[float]:
        """The mean over the domains, so that always naming the commonest one scores chance."""
        seen = self.seen.numpy()
        if not seen.any():
            return []
        return (self.hits.numpy()[:, seen > 0] / seen[seen > 0]).mean(axis=1).tolist()

    @property
    def chance(self) -> float:
        return 1 / max(int(np.count_nonzero(self.seen.numpy())), 1)

    def summary(self) -> str:
        figures = ", ".join(f"{gate}: {share:.0%}" for gate, share in enumerate(self.accuracies()))
        return f"Each gate's accuracy in the last epoch (chance is {self.chance:.0%}): {figures}."

    def warning(self) -> str | None:
        if self.chance == 1:
            return None
        is_dead = self.spread.numpy() < DEAD_SPREAD * self.seen.numpy().sum()
        is_guessing = np.array(self.accuracies()) < self.chance + CHANCE_MARGIN
        findings = [
            f"{state}: gate {', '.join(map(str, np.flatnonzero(which)))}"
            for state, which in (
                ("dead, with one answer for every image", is_dead),
                (f"at chance, near {self.chance:.0%}", is_guessing & ~is_dead),
            )
            if which.any()
        ]
        if not findings:
            return None
        return (
            f"Some gates cannot tell the kinds of attack apart ({'; '.join(findings)}), so their "
            "layers gain nothing over plain BN. Train for longer. On photos, only the noise gate "
            "has been seen to learn."
        )
