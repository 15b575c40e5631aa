"""Training with no attack."""

from dataclasses import dataclass

import keras

from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class Vanilla(Method):
    """Clean images only."""

    is_adversarial = False

    def examples(self, step: Step) -> dict[str, Examples]:
        return {"clean": Examples(step.images)}
