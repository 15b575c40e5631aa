"""AVG (Tramèr and Boneh, 2019)."""

from dataclasses import dataclass

import keras

from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class AVG(Method):
    """The mean loss of the clean batch and of its attack in each norm.

    Args:
        clean: Whether the clean batch counts, as in the GBN paper. Maini et al. leave it out.
    """

    clean: bool = True

    def examples(self, step: Step) -> dict[str, Examples]:
        attacked = {norm: Examples(step.attack(norm)) for norm in step.threat.norms}
        return {"clean": Examples(step.images), **attacked} if self.clean else attacked
