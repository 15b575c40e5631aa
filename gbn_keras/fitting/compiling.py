"""Whether XLA can compile a training step, which needs more of it than Keras's own does."""

from typing import Any

from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.layers.routing import routing


def xla_can_attack(model: Any) -> bool:
    """Keras needs no gradient in the images, and XLA lacks that of some layers, as of resizing."""

    def gradient(images: Tensor) -> Tensor:
        with routing():
            return backend.input_gradient(lambda at: (model.attacked.logits(at), ()), images)[0]

    return backend.xla_compiles(gradient, model.attacked.probes[:2])
