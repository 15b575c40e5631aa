"""`gbn.wrap`, and the way from anything that serves as a classifier to its source."""

import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np

from gbn_core.caller import describe_guesses
from gbn_core.convention import Convention
from gbn_core.errors import InputError
from gbn_core.layout import declared_image_shape, fits
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling.adapter import Adapter
from gbn_keras.calling.files import open_model
from gbn_keras.calling.functions import FunctionSource
from gbn_keras.calling.keras_model import KerasSource
from gbn_keras.calling.measuring import measuring
from gbn_keras.calling.source import TensorSource
from gbn_keras.inputs import checked_images, unit_range

SIDE_FOR_ANY_SIZE = 96


def wrap(
    model: Any,
    scale: float = 1.0,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    channels_first: bool | None = None,
    output: str | int | None = None,
    returns: str | None = None,
) -> keras.Model:
    """Any model as a Keras model from channels-last images in [0, 1] to float32 logits.

    One output becomes two classes, and radii stay on the [0, 1] scale. What is left as None is
    found out and printed, or refused if it cannot be told.

    Args:
        model: A Keras model, a `torch.nn.Module`, a function, or the path of a model's file. It is
            not copied, so training the result trains it.
        scale: The model is given `(images * scale - mean) / std`.
        mean: A number, or one for each channel.
        std: The same.
        channels_first: By default read from the input's shape; True for a PyTorch module.
        output: The name or index of one of several outputs.
        returns: `"logits"`, `"probabilities"` or `"log-probabilities"`.
    """
    arguments: Any = (scale, mean, std, channels_first, output, returns)
    wrapped = WrappedModel(model, Convention(*arguments), tells_guesses=True)
    if (shape := wrapped.image_shape) is not None and None not in shape:
        wrapped.build((None, *shape))
    return wrapped


@keras.saving.register_keras_serializable("gbn_keras")
class WrappedModel(keras.Model):
    """What `wrap` returns. `model` is the Keras model inside, if there is one."""

    model: keras.Layer | None
    source: TensorSource

    def __init__(
        self, model: Any, convention: Convention, tells_guesses: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**{"name": "wrapped", **kwargs, "dtype": "float32", "autocast": False})
        if isinstance(model, str | os.PathLike):
            model = open_model(model)[0]
        if isinstance(model, WrappedModel):
            if convention not in (Convention(), Convention(returns="logits")):
                raise InputError(
                    "This model is wrapped already, so it takes images in [0, 1] and returns "
                    "logits. Use it as it is, or wrap the original."
                )
            model, convention = model.model or model.source, model.convention
        self.model = model if isinstance(model, keras.Layer) else None
        self.source = model if isinstance(model, TensorSource) else _source(lambda: model)
        self.convention, self.tells_guesses = convention, tells_guesses
        # Behind a function, Keras does not try to save them.
        adapters: dict[tuple[int, ...], Adapter] = {}
        self._adapters = lambda: adapters

    @property
    def image_shape(self) -> tuple[int | None, ...] | None:
        return declared_image_shape(self.source, self.convention.channels_first)

    @property
    def input_shape(self) -> tuple[int | None, ...] | None:
        return None if self.image_shape is None else (None, *self.image_shape)

    @property
    def seen_shapes(self) -> list[tuple[int, ...]]:
        return list(self._adapters())

    def adapter(self, image_shape: tuple[Any, ...]) -> Adapter:
        adapters = self._adapters()
        if None in image_shape and adapters:
            return next(iter(adapters.values()))
        shape = tuple(size or SIDE_FOR_ANY_SIZE for size in image_shape)
        if shape not in adapters:
            with backend.eagerly(), measuring(self.model):
                adapter = Adapter(self.source, self.convention, shape)
                adapter.settle()
            if (
                self.tells_guesses
                and not adapters
                and (said := describe_guesses(adapter.summary()))
            ):
                print(said, file=sys.stderr)
            adapters[shape] = adapter
        return adapters[shape]

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.adapter(tuple(input_shape[1:]))

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        return self.adapter(tuple(images.shape[1:])).logits(unit_range(images), bool(training))

    def compute_output_spec(self, images: Any, training: bool = False) -> keras.KerasTensor:
        classes = self.adapter(tuple(images.shape[1:])).reading.num_classes
        return keras.KerasTensor((images.shape[0], classes), "float32")

    def around(self, model: keras.Model) -> "WrappedModel":
        """Another Keras model, called as this one is."""
        wrapped = WrappedModel(model, self.convention, name=self.name)
        for shape in self.seen_shapes[:1]:
            wrapped.build((None, *shape))
        return wrapped

    def get_config(self) -> dict[str, Any]:
        if self.model is None:
            raise InputError("Only a wrapped Keras model can be saved. Keep the original's file.")
        return {
            "name": self.name,
            "model": keras.saving.serialize_keras_object(self.model),
            "convention": self.convention.stated,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model = keras.saving.deserialize_keras_object(config["model"])
        return cls(model, Convention(**config["convention"]), name=config["name"])


def _source(reference: Callable[[], Any]) -> TensorSource:
    model, torch = reference(), sys.modules.get("torch")
    if isinstance(model, keras.Layer):
        return KerasSource(reference)
    if torch and isinstance(model, torch.nn.Module):
        from gbn_keras.calling.torch_module import TorchSource

        return TorchSource(reference)
    if not callable(model):
        raise InputError(
            "Expected a Keras classifier, a torch.nn.Module, a function or a model's file; got "
            f"{type(model).__name__}."
        )
    return FunctionSource(reference)


def as_classifier(model: Any) -> Any:
    """`model`, or a wrapper if it is a path or cannot be a weak dictionary's key."""
    try:
        hash(weakref.ref(model))
    except TypeError:
        return WrappedModel(model, Convention())
    return WrappedModel(model, Convention()) if isinstance(model, os.PathLike) else model


def parts_of(classifier: Any) -> tuple[TensorSource, Convention]:
    """A bare model has the defaults. Neither part keeps `classifier` alive."""
    if isinstance(classifier, WrappedModel):
        return classifier.source, classifier.convention
    return _source(weakref.ref(classifier)), Convention()


def images_for(classifier: Any, images: Any) -> np.ndarray:
    """`checked_images` in the classifier's shape, or in the very form that its input has."""
    source, convention = parts_of(classifier)
    shape, own = declared_image_shape(source, convention.channels_first), source.input_shape
    given = tuple(getattr(images, "shape", ())[1:])
    is_plain = source.usually_channels_first is False and not isinstance(classifier, WrappedModel)
    return checked_images(images, own if is_plain and own and fits(given, own) else shape)
