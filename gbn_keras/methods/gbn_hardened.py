"""GBN, trained against an attacker who also steers the gates."""

from dataclasses import dataclass

import keras
from keras import ops

from gbn_keras.attacks.ascent import AscentAttack
from gbn_keras.backend import Tensor
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.random_branch import check_random_share, random_branches
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class HardenedGBN(Method):
    """GBN that is attacked and trained as it runs at inference, on each example's worst version.

    The attacks go through the gates, so they steer them wherever that pays. Each branch takes its
    statistics from its own domain and the gates learn the domains, as in GBN, but the output is the
    gates' mixture, so that the loss sees what a wrong gate costs.

    Args:
        shrink: Whether APGD in l1 starts at random within three times the radius and shrinks to
            it. That finds pixels which have no gradient near the image, as under max pooling.
        quiet: Whether the linf attack is PGD that starts in little or no noise. Full noise, and
            APGD's long first step, alert the gates, so that only the linf branch is ever attacked.
            `"shrinking-pgd"` starts at the image as it is.
        clean_weight: Of the clean loss, beside the worst version's.
        misrouting: The share of the versions that train through a random branch, not the gates'.
    """

    attack: str = "apgd"
    shrink: bool = True
    quiet: bool = True
    clean_weight: float = 0.0
    misrouting: float = 0.0

    normalization = "gbn"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_random_share(self.misrouting)

    def training_attack(self, norm: str) -> AscentAttack:
        has_little_noise = self.quiet and norm == "linf" and self.attack != "shrinking-pgd"
        if has_little_noise or (self.shrink and (self.attack, norm) == ("apgd", "l1")):
            return self._hardened_attack(norm)
        return super().training_attack(norm)

    def examples(self, step: Step) -> dict[str, Examples]:
        attacked = {
            norm: Examples(step.attack(norm), step.threat.domain(norm))
            for norm in step.threat.norms
        }
        return {"clean": Examples(step.images, 0), **attacked}

    def mixture(self, step: Step, own: Tensor, gated: Tensor) -> Tensor:
        if not self.misrouting:
            return gated
        is_random, branch = random_branches(step, ops.shape(own)[0], self.misrouting)
        other = ops.one_hot(branch, own.shape[-1], dtype="float32")
        return ops.where(is_random[:, None], other, gated)

    def loss(self, step: Step, logits: dict[str, Tensor]) -> Tensor:
        worst = ops.max(ops.stack([step.loss(batch) for batch in logits.values()]), axis=0)
        return worst + self.clean_weight * step.loss(logits["clean"])
