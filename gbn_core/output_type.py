"""What a model's output means. Nothing else in the project decides that."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gbn_core.errors import InputError
from gbn_core.last_operation import LastOperation
from gbn_core.preprocessing import how_to_state

# Wide enough for probabilities in bfloat16.
SLACK = 0.02
_ROUNDING = 1e-3
_SMALLEST = 1e-37


class UnclearOutput(InputError):
    def __init__(self, message: str, last_operation: LastOperation) -> None:
        super().__init__(message)
        self.last_operation = last_operation


@dataclass(frozen=True)
class OutputType:
    """How the numbers that a model returns become logits and classes.

    Attributes:
        returns: `"logits"`, `"probabilities"` or `"log-probabilities"`.
        shape: Of one image's output.
        sums_to_one: Whether probabilities share a whole, or each class has its own.
        is_activation: Whether probabilities come straight from a softmax or a sigmoid.
    """

    returns: str
    shape: tuple[int, ...]
    sums_to_one: bool = False
    is_activation: bool = False

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def num_classes(self) -> int:
        return max(self.width, 2)

    def logits(self, outputs: Any, ops: Any = np) -> Any:
        """For at least two classes, from float32 `(batch, width)`. `ops` may be `keras.ops`."""

        def log(values: Any) -> Any:
            return ops.log(ops.maximum(values, _SMALLEST))

        if self.width > 1:
            if self.returns != "probabilities":
                return outputs
            return log(outputs) if self.sums_to_one else log(outputs) - log(1 - outputs)
        if self.returns == "logits":
            return ops.concatenate([ops.zeros_like(outputs), outputs], axis=-1)
        if self.returns == "probabilities":
            return log(ops.concatenate([1 - outputs, outputs], axis=-1))
        return ops.concatenate([log(1 - ops.exp(outputs)), outputs], axis=-1)

    def classes(self, outputs: np.ndarray) -> np.ndarray:
        """-1 where the output is not a number."""
        # A logarithm could round two close probabilities to one value.
        classes = (outputs if self.width > 1 else self.logits(outputs)).argmax(1)
        is_usable = ~np.isnan(outputs).any(1) & np.isfinite(outputs.max(1))
        return np.where(is_usable, classes, -1).astype("int32")

    def confidences(self, outputs: np.ndarray) -> np.ndarray:
        """The probability of each row's likeliest class."""
        if self.returns == "probabilities" and self.width > 1:
            return outputs.max(1)
        logits = self.logits(outputs)
        return 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)

    def require_possible(self, name: str, outputs: np.ndarray) -> None:
        is_possible = {
            "probabilities": _is_bounded(outputs),
            "log-probabilities": self.width > 1 or not (outputs > _ROUNDING).any(),
        }
        if not is_possible.get(self.returns, True):
            raise InputError(
                f"{name} returns values from {np.nanmin(outputs):.3g} to {np.nanmax(outputs):.3g}, "
                f"which are not {self.returns}. Say what they are with {how_to_state('returns')}."
            )


def are_alike(outputs: np.ndarray, others: np.ndarray) -> bool:
    """Equal up to float32 rounding."""
    tolerance = 1e-4 * np.abs(np.nan_to_num(outputs, posinf=0, neginf=0)).max()
    return outputs.shape == others.shape and np.allclose(
        outputs, others, rtol=0, atol=tolerance, equal_nan=True
    )


def _is_bounded(outputs: np.ndarray) -> bool:
    return not ((outputs < -_ROUNDING) | (outputs > 1 + _ROUNDING)).any()


def sums_to_one(outputs: np.ndarray) -> bool:
    totals = outputs.sum(1)[~np.isnan(outputs).any(1)]
    return outputs.shape[1] > 1 and len(totals) > 0 and bool((np.abs(totals - 1) < SLACK).all())


def guess_returns(
    name: str,
    outputs: np.ndarray,
    far: Callable[[], np.ndarray],
    last_operation: Callable[[], LastOperation],
) -> str:
    """From the outputs for probe images. The other two are asked only where those leave doubt.

    Args:
        far: The outputs for inputs far outside [0, 1], which drive a logit to any value.
    """
    if np.isnan(outputs).all():
        return "logits"
    if outputs.shape[1] == 1:
        return _of_one_output(name, outputs, far, last_operation)
    # Every type of several outputs gives the same classes, so none needs refusing.
    if _is_bounded(outputs):
        if last_operation() in ("softmax", "sigmoid"):
            return "probabilities"
        if last_operation() == "linear":
            return "logits"
        if sums_to_one(outputs):
            return "probabilities"
        seen = np.concatenate([outputs, far()])
        # Outputs that never move, as behind a kernel of zeros, show no bound.
        shows_bound = last_operation() == "blend" or not (seen == seen[0]).all()
        return "probabilities" if _is_bounded(seen) and shows_bound else "logits"
    is_log = not (outputs > _ROUNDING).any() and sums_to_one(np.exp(outputs))
    return "log-probabilities" if is_log else "logits"


def _of_one_output(
    name: str,
    outputs: np.ndarray,
    far: Callable[[], np.ndarray],
    last_operation: Callable[[], LastOperation],
) -> str:
    """A wrong type gives every image one class, so the right one is that which gives both."""

    def has_both_signs(values: np.ndarray) -> bool:
        return bool((values < -_ROUNDING).any() and (values > _ROUNDING).any())

    if has_both_signs(outputs):
        return "logits"
    if last_operation() == "sigmoid":
        return "probabilities"
    seen = np.concatenate([outputs, far()])
    if has_both_signs(seen):
        return "logits"
    low, high = float(np.nanmin(seen)), float(np.nanmax(seen))
    if _is_bounded(seen):
        is_wide, has_both_classes = low < 0.1 and high > 0.9, low < 0.5 < high
        if (
            is_wide
            or last_operation() == "blend"
            or (has_both_classes and last_operation() == "unknown")
        ):
            return "probabilities"
    if last_operation() == "linear" or (
        last_operation() == "weighted blend" and not _is_bounded(seen)
    ):
        return "logits"
    if low < math.log(0.1) and math.log(0.9) < high <= _ROUNDING:
        return "log-probabilities"
    raise UnclearOutput(
        f"{name} has one output, seen from {low:.3g} to {high:.3g}, and it cannot be told whether "
        f"that is a logit, a probability or its logarithm. Say which with "
        f"{how_to_state('returns')}. A class number is none of these: return the scores.",
        last_operation(),
    )
