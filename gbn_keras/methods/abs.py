"""The training of analysis by synthesis (Schott et al., 2019)."""

from dataclasses import dataclass

import keras
from keras import ops

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.layers.synthesis import LATENTS, Synthesis
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.memory import Memory
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class ABS(Method):
    """Trains each autoencoder of `gbn.models.analysis_by_synthesis` on its own class's images.

    Nothing is attacked or classified. One prediction is dear, so validation is on clean images.
    """

    is_adversarial = attacks_in_validation = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_best:
            raise InputError("ABS validates without attacks. Leave out `keep_best`.")

    def make_memory(self, classifier: keras.Model) -> Memory:
        if not isinstance(classifier.layers[-1], Synthesis) or len(classifier.layers) > 2:
            raise InputError(
                f"The method abs trains only analysis_by_synthesis; got {classifier.name}."
            )
        return Memory()

    def examples(self, step: Step) -> dict[str, Examples]:
        return {}

    def loss(self, step: Step, logits: dict[str, Tensor]) -> Tensor:
        noise = backend.normal((ops.shape(step.labels)[0], LATENTS), step.fresh_seed())
        images = ops.reshape(step.images, (-1, *step.classifier.model.input_shape[1:]))
        return step.classifier.model.layers[-1].training_losses(images, step.labels, noise)
