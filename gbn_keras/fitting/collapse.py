"""Notices when one-gradient training collapses, and keeps the weights from before."""

from typing import Any

import keras
from scipy import stats

from gbn_core.migrations import load_older_part
from gbn_keras.fitting.state import WeightCopy

# In sound training, several steps take up to about 15 points more than one does.
WIDE_GAP, NARROW_GAP = 0.25, 0.1
FEWEST_LOST_IMAGES = 5
SIGNIFICANCE = 0.05
# For an older file, which does not say how many were validated.
_USUAL_IMAGES = 100


def has_collapsed(one_step: float, iterative: float, before: float, images: int) -> bool:
    """From the union accuracies under one attack step, under several, and under several before.

    A model that is seldom right cannot show a wide gap, so a narrow one counts if it is sudden.
    """
    gap = one_step - iterative
    return (
        iterative < one_step / 2
        and round(gap * images) >= FEWEST_LOST_IMAGES
        and gap > (NARROW_GAP if iterative < before / 2 else WIDE_GAP)
    )


def is_worth_going_back(earlier: float, last: float, clean_loss: float, images: int) -> bool:
    """From two union accuracies, and the clean accuracy that the earlier weights would cost."""
    right = [round(each * images) for each in (earlier, last)]
    table = [right, [images - each for each in right]]
    is_beyond_noise = stats.fisher_exact(table, alternative="greater").pvalue < SIGNIFICANCE
    return bool(is_beyond_noise) and earlier - last > clean_loss


class CollapseGuard(WeightCopy):
    """The weights of the last epoch whose validation showed no collapse."""

    def __init__(self, classifier: keras.Model) -> None:
        super().__init__(classifier)
        self.good_epoch, self.good_score = self.add_state(), self.add_state()
        # The newest validation's figures, and the epoch since which they show a collapse.
        self.one_step, self.iterative, self.bad_epoch = (self.add_state() for _ in range(3))
        self.good_clean, self.clean, self.images = (self.add_state() for _ in range(3))

    def load_own_variables(self, store: Any) -> None:
        if not load_older_part("guard", self.variables, store):
            super().load_own_variables(store)

    def inspect(
        self, clean: float, one_step: float, iterative: float, images: int, epoch_count: int
    ) -> None:
        self.clean.assign(clean)
        self.images.assign(images)
        self.one_step.assign(one_step)
        self.iterative.assign(iterative)
        if not has_collapsed(one_step, iterative, float(self.good_score.numpy()), images):
            self.store()
            self.good_epoch.assign(epoch_count)
            self.good_score.assign(iterative)
            self.good_clean.assign(clean)
            self.bad_epoch.assign(0)
        elif not self.is_collapsed:
            self.bad_epoch.assign(epoch_count)

    @property
    def is_collapsed(self) -> bool:
        return bool(self.bad_epoch.numpy())

    def settle(self, may_restore: bool) -> str | None:
        """Goes back to the good weights if training ended clearly worse. Returns what to tell."""
        if not self.is_collapsed:
            return None
        one_step, iterative = float(self.one_step.numpy()), float(self.iterative.numpy())
        good_epoch, good_score = int(self.good_epoch.numpy()), float(self.good_score.numpy())
        clean, good_clean = float(self.clean.numpy()), float(self.good_clean.numpy())
        clean_loss = clean - good_clean if good_clean else 0.0
        images = int(self.images.numpy()) or _USUAL_IMAGES
        if not may_restore:
            outcome = "The best epoch's weights are kept."
        elif good_epoch and is_worth_going_back(good_score, iterative, clean_loss, images):
            self.recall()
            outcome = f"The weights of epoch {good_epoch} are kept, which had {good_score:.0%}."
        else:
            outcome = "No earlier weights were clearly better, so the last ones are kept."
        return (
            f"Training collapsed by epoch {int(self.bad_epoch.numpy())}: {one_step:.0%} of the "
            f"images resist one attack step, and only {iterative:.0%} resist several. {outcome} "
            "Raise the method's `noise`, lower the radii or the learning rate, or train with "
            "gbn-hardened."
        )
