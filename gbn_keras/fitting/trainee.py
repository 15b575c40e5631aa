"""How training calls its classifier."""

import keras

from gbn_core.convention import Convention
from gbn_core.layout import declared_image_shape
from gbn_core.reading import UnclearOutput
from gbn_core.source import Shape
from gbn_keras.calling.adapter import Adapter
from gbn_keras.calling.keras_model import KerasSource
from gbn_keras.calling.wrapped import WrappedModel, parts_of


def image_shape_of(classifier: keras.Model) -> Shape | None:
    source, convention = parts_of(classifier)
    return declared_image_shape(source, convention.channels_first)


def adapter_for(classifier: keras.Model, image_shape: tuple[int, ...]) -> Adapter:
    """A wrapped model is trained as what it has become: a Keras model that returns logits."""
    source = KerasSource(lambda: classifier)
    returns = "logits" if isinstance(classifier, WrappedModel) else None
    try:
        adapter = Adapter(source, Convention(returns=returns), image_shape)
    except UnclearOutput as error:
        if error.ending != "weighted blend":
            raise
        # Training would not keep a dense layer's output within [0, 1].
        adapter = Adapter(source, Convention(returns="logits"), image_shape)
        adapter.guessed.append("returns")
    adapter.settle()
    return adapter
