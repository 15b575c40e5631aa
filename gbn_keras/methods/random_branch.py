"""An attacker can steer a gate, so some examples train through a branch that is not theirs."""

from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.methods.step import Step


def check_random_share(share: float) -> None:
    if not 0 <= share <= 1:
        raise InputError(f"`misrouting` is a share from 0 to 1; got {share}.")


def random_branches(step: Step, count: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """For each of `count` examples: whether it takes a random branch, and which."""
    # A fixed seed, so that the attack and every layer draw the same branches.
    draws = backend.uniform((2, count), backend.fold_seed(step.seed, -2))
    return draws[1] < share, ops.cast(draws[0] * step.threat.num_domains, "int32")
