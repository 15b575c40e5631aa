"""The Brendel and Bethge attack (Brendel et al., 2019), through foolbox."""

import importlib.util
import warnings
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from gbn_keras.attacks.base import NO_HINTS, Attack, Hints, OnProgress, Outcome, unobserved
from gbn_keras.attacks.check import is_adversarial, pulled_inside
from gbn_keras.calling.classifier import Classifier

TRIES_TO_START = 40


@dataclass(frozen=True, kw_only=True)
class BrendelBethge(Attack):
    """Follows the boundary from a misclassified image to the original, using its gradient.

    It needs `pip install "gbn-keras[foolbox]"`, and its first call compiles for about a minute.
    It starts from another image of the call or from noise. Examples broken in one restart are
    left out of the next.

    Args:
        steps: In one run.
        step_size: The trust region, as a share of the distance.
    """

    steps: int = 1000
    step_size: float = 0.001

    @staticmethod
    def unavailable() -> str | None:
        if keras.backend.backend() != "tensorflow":
            return "needs the TensorFlow backend"
        if not all(map(importlib.util.find_spec, ("foolbox", "numba"))):
            return 'needs foolbox: pip install "gbn-keras[foolbox]"'
        return None

    def cost(self, classifier: Classifier) -> float:
        return 3 * self.steps * self.restarts

    def run(
        self,
        classifier: Classifier,
        images: np.ndarray,
        labels: np.ndarray,
        on_progress: OnProgress = unobserved,
        hints: Hints = NO_HINTS,
    ) -> Outcome:
        random = np.random.default_rng(self.seed)
        found, radii = images.copy(), self.radii(hints, len(images))
        is_broken = classifier.decisions(images) != labels
        ever_started = is_broken.copy()
        for restart in range(self.restarts):
            starts, has_start = _misclassified_starts(classifier, images, labels, random)
            ever_started |= has_start
            wanted = np.flatnonzero(has_start & ~is_broken)
            for at in range(0, len(wanted), self.batch_size):
                rows = wanted[at : at + self.batch_size]
                nearest = self._nearest_mistakes(
                    classifier, images[rows], labels[rows], starts[rows]
                )
                # Points on the boundary are wrong by a hair, so go a little past it.
                beyond = np.clip(images[rows] + 1.002 * (nearest - images[rows]), 0, 1)
                for points in (nearest, beyond):
                    points = pulled_inside(self.norm, radii[rows], images[rows], points)
                    wins = is_adversarial(
                        classifier, self.norm, radii[rows], images[rows], labels[rows], points
                    )
                    found[rows[wins]] = points[wins]
                    is_broken[rows[wins]] = True
            on_progress((restart + 1) / self.restarts)
        return Outcome(found, int((~ever_started).sum()))

    def _nearest_mistakes(
        self, classifier: Classifier, images: np.ndarray, labels: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import foolbox

            kind = {"l1": "L1", "l2": "L2", "linf": "Linfinity"}[self.norm]
            attack = getattr(foolbox.attacks, f"{kind}BrendelBethgeAttack")(
                steps=self.steps, lr=self.step_size, momentum=0.8, binary_search_steps=10
            )
            nearest = attack.run(
                foolbox.TensorFlowModel(
                    classifier.compiled("logits", classifier.logits), bounds=(0, 1)
                ),
                ops.convert_to_tensor(images),
                ops.convert_to_tensor(labels, "int64"),
                starting_points=ops.convert_to_tensor(starts),
            )
        return np.nan_to_num(ops.convert_to_numpy(nearest)).clip(0, 1)


def _misclassified_starts(
    classifier: Classifier, images: np.ndarray, labels: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    starts, has_start = images.copy(), np.zeros(len(images), bool)
    for attempt in range(TRIES_TO_START):
        if attempt < TRIES_TO_START // 2:
            candidates = random.permutation(images)
        else:
            candidates = random.random(images.shape, "float32")
        fits = ~has_start & (classifier.predict_logits(candidates).argmax(1) != labels)
        starts[fits], has_start[fits] = candidates[fits], True
        if has_start.all():
            break
    return starts, has_start
