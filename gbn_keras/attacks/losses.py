"""Per-example losses for an attack to raise. Each takes logits and labels."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from gbn_keras.backend import Tensor

# A lead this small, relative to the logits, could be lost to rounding at another batch size.
SAFE_LEAD = 1e-4
# In place of a target class, or of its rank: any mistake will do.
UNTARGETED = -1


def _is_class(logits: Tensor, classes: Tensor) -> Tensor:
    return ops.equal(classes[:, None], ops.arange(logits.shape[-1], dtype="int32"))


def logit_of(logits: Tensor, classes: Tensor) -> Tensor:
    return ops.sum(ops.where(_is_class(logits, classes), logits, 0.0), axis=-1)


def _rivals(logits: Tensor, labels: Tensor) -> Tensor:
    return ops.where(_is_class(logits, labels), -1e30, logits)


def rivals_ranked(logits: Tensor, labels: Tensor, ranks: Sequence[int]) -> Tensor:
    """`(batch, ranks)`: the wrong class of each rank, 0 being the likeliest."""
    likeliest = ops.top_k(_rivals(logits, labels), max(*ranks, 0) + 1)[1]
    rivals = ops.take(ops.cast(likeliest, "int32"), np.maximum(ranks, 0), axis=1)
    return ops.where(np.equal(ranks, UNTARGETED), UNTARGETED, rivals)


def is_right(logits: Tensor, labels: Tensor) -> Tensor:
    """1 or 0. An answer with a logit that is not a number is wrong."""
    agrees = ops.equal(ops.cast(ops.argmax(logits, axis=-1), "int32"), labels)
    return ops.cast(ops.logical_and(agrees, ops.isfinite(ops.sum(logits, axis=-1))), "float32")


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the best wrong class is ahead of the right one."""
    return ops.max(_rivals(logits, labels), axis=-1) - logit_of(logits, labels)


def leads(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`margin` in NumPy. The logits may have more axes in front."""
    is_own = labels[:, None] == np.arange(logits.shape[-1])
    return np.where(is_own, -np.inf, logits).max(-1) - np.where(is_own, logits, 0).sum(-1)


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """The log odds of a mistake. Cross-entropy is its softplus.

    So it ranks points as cross-entropy does and its gradient points the same way, but it does not
    round to zero when the model is confident.
    """
    return ops.logsumexp(_rivals(logits, labels), axis=-1) - logit_of(logits, labels)


def targeted_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return logit_of(logits, targets) - logit_of(logits, labels)


def divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """KL(softmax(logits) || softmax(other_logits))."""
    own, other = ops.log_softmax(logits), ops.log_softmax(other_logits)
    return ops.sum(ops.exp(own) * (own - other), axis=-1)
