"""NCAT's loss (Sriramanan et al., 2022) on `fast`'s attacks, to try it at equal time."""

import dataclasses
from dataclasses import dataclass

from keras import ops

from gbn_keras.backend import Tensor
from gbn_keras.methods import Examples, Fast, Step


@dataclass(frozen=True, kw_only=True)
class NuclearFast(Fast):
    """Clean cross-entropy, and the nuclear norm of what the attack does to the batch's logits.

    Its authors' attack climbs that same loss; this one climbs cross-entropy, a pass cheaper.
    """

    nuclear: float = 4.0

    def examples(self, step: Step) -> dict[str, Examples]:
        attacked = Fast.examples(dataclasses.replace(self, clean_share=0.0), step)["mixed"]
        return {"clean": Examples(step.images), "attacked": Examples(attacked.images)}

    def loss(self, step: Step, logits: dict[str, Tensor]) -> Tensor:
        change = logits["attacked"] - logits["clean"]
        squares = ops.eigh(ops.transpose(change) @ change + 1e-4 * ops.eye(change.shape[1]))[0]
        norm = ops.sum(ops.sqrt(ops.maximum(squares, 1e-6)))
        return step.loss(logits["clean"]) + self.nuclear * step.warmup * norm / step.count
