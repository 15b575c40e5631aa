"""`gbn.wrap`, and the way from anything that serves as a model to its `Classifier`."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from gbn_core.errors import InputError
from gbn_core.layout import declared_image_shape, fits
from gbn_core.output_type import UnclearOutput
from gbn_core.predictor import BATCH_SIZE, describe_guesses
from gbn_core.preprocessing import Preprocessing
from gbn_core.source import Shape
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.calling.files import open_model
from gbn_keras.calling.functions import FunctionSource
from gbn_keras.calling.keras_model import SIDE_FOR_ANY_SIZE, KerasSource
from gbn_keras.calling.measuring import measuring
from gbn_keras.calling.source import TensorSource
from gbn_keras.inputs import checked_images, unit_range
from gbn_keras.layers.routing import current_routing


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
    found out and printed, or refused if it cannot be told. The result keeps what attacks compile
    for it while that still fits it, so several attacks are quicker than on the bare model.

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
    wrapped = WrappedModel(model, Preprocessing(*arguments), tells_guesses=True)
    if (shape := wrapped.image_shape) is not None and None not in shape:
        wrapped.build((None, *shape))
    return wrapped


@dataclasses.dataclass(eq=False)
class _Kept:
    """A wrapped model's classifiers by image shape. Keras would try to save a bare dictionary."""

    called: dict[tuple[int, ...], Classifier] = dataclasses.field(default_factory=dict)
    attacked: dict[tuple[int, ...], Classifier] = dataclasses.field(default_factory=dict)


@keras.saving.register_keras_serializable("gbn_keras")
class WrappedModel(keras.Model):
    """What `wrap` returns. `model` is the Keras model inside, if there is one."""

    model: keras.Layer | None
    source: TensorSource

    def __init__(
        self, model: Any, preprocessing: Preprocessing, tells_guesses: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**{"name": "wrapped", **kwargs, "dtype": "float32", "autocast": False})
        if isinstance(model, str | os.PathLike):
            model = open_model(model)[0]
        if isinstance(model, WrappedModel):
            if preprocessing not in (Preprocessing(), Preprocessing(returns="logits")):
                raise InputError(
                    "This model is wrapped already, so it takes images in [0, 1] and returns "
                    "logits. Use it as it is, or wrap the original."
                )
            model, preprocessing = model.model or model.source, model.preprocessing
        self.model = model if isinstance(model, keras.Layer) else None
        self.source = model if isinstance(model, TensorSource) else _source(model)
        self.preprocessing, self.tells_guesses = preprocessing, tells_guesses
        self._kept = _Kept()

    @property
    def image_shape(self) -> tuple[int | None, ...] | None:
        return declared_image_shape(self.source, self.preprocessing.channels_first)

    @property
    def input_shape(self) -> tuple[int | None, ...] | None:
        return None if self.image_shape is None else (None, *self.image_shape)

    @property
    def seen_shapes(self) -> list[tuple[int, ...]]:
        return list(self._kept.called)

    def _classifier(self, image_shape: tuple[Any, ...]) -> Classifier:
        """The model as it is, in its own precision."""
        kept = self._kept.called
        if None in image_shape and kept:
            return next(iter(kept.values()))
        shape = tuple(size or SIDE_FOR_ANY_SIZE for size in image_shape)
        if shape not in kept:
            with backend.eagerly(), measuring(self.model):
                classifier = Classifier.of(self.source, self.preprocessing, shape).checked()
            guesses = describe_guesses(classifier.summary())
            if self.tells_guesses and guesses and not kept:
                print(guesses, file=sys.stderr)
            kept[shape] = classifier
        return kept[shape]

    def attacked(self, images: np.ndarray, batch_size: int, reuse: bool) -> Classifier:
        """The model as attacks see it. Its traces read the weights anew at each call."""
        source, shape, route = self.source, images.shape[1:], current_routing()
        is_routed = route.is_forced or route.temperature is not None
        if not source.can_change and not is_routed and shape in self._kept.called:
            return self._kept.called[shape]
        # A model outside the graph follows its owner's changes, so its traces cannot show them.
        if not reuse or is_routed or source.has_own_backward:
            return _attacked(source, self.preprocessing, shape, batch_size)
        kept = self._kept.attacked.get(shape)
        if kept is None or not kept.still_computes(source, images):
            kept = _attacked(source, self.preprocessing, shape, batch_size)
            if kept.is_differentiable:
                kept.predict_logits(images[:1])  # The trace to compare is as old as the others.
                self._kept.attacked[shape] = kept
        return kept

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self._classifier(tuple(input_shape[1:]))

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        return self._classifier(tuple(images.shape[1:])).logits(unit_range(images), bool(training))

    def compute_output_spec(self, images: Any, training: bool = False) -> keras.KerasTensor:
        classes = self._classifier(tuple(images.shape[1:])).num_classes
        return keras.KerasTensor((images.shape[0], classes), "float32")

    def around(self, model: keras.Model) -> "WrappedModel":
        """A copy of its Keras model, called as that is. Nothing is found out anew."""
        wrapped = WrappedModel(model, self.preprocessing, name=self.name)
        for shape, classifier in self._kept.called.items():
            wrapped._kept.called[shape] = classifier.through(model)
        for shape in self.seen_shapes[:1]:
            wrapped.build((None, *shape))
        return wrapped

    def get_config(self) -> dict[str, Any]:
        if self.model is None:
            raise InputError("Only a wrapped Keras model can be saved. Keep the original's file.")
        return {
            "name": self.name,
            "model": keras.saving.serialize_keras_object(self.model),
            "convention": self.preprocessing.stated,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model = keras.saving.deserialize_keras_object(config["model"])
        return cls(model, Preprocessing(**config["convention"]), name=config["name"])


def _source(model: Any) -> TensorSource:
    if isinstance(model, keras.Layer):
        return KerasSource(model)
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        from gbn_keras.calling.torch_module import TorchSource

        return TorchSource(model)
    if not callable(model):
        raise InputError(
            "Expected a Keras classifier, a torch.nn.Module, a function or a model's file; got "
            f"{type(model).__name__}."
        )
    return FunctionSource(model)


def opened(model: Any) -> Any:
    """`model`, or the model that it is the path of."""
    return WrappedModel(model, Preprocessing()) if isinstance(model, str | os.PathLike) else model


def parts_of(model: Any) -> tuple[TensorSource, Preprocessing]:
    """A bare model has the default preprocessing."""
    if isinstance(model, WrappedModel | Classifier):
        return model.source, model.preprocessing
    return _source(model), Preprocessing()


def image_shape_of(model: Any) -> Shape | None:
    """`(height, width, channels)`, with None for any size; None if the model does not tell."""
    source, preprocessing = parts_of(model)
    return declared_image_shape(source, preprocessing.channels_first)


def images_for(model: Any, images: Any) -> np.ndarray:
    """`checked_images` in the model's shape, or in the very form that its input has."""
    if isinstance(model, Classifier):
        return checked_images(images, model.image_shape)
    source, given = parts_of(model)[0], tuple(getattr(images, "shape", ())[1:])
    is_plain = source.usually_channels_first is False and not isinstance(model, WrappedModel)
    if is_plain and source.input_shape and fits(given, source.input_shape):
        return checked_images(images, source.input_shape)
    return checked_images(images, image_shape_of(model))


def classifier_of(
    model: Any, images: np.ndarray, batch_size: int = BATCH_SIZE, reuse: bool = False
) -> Classifier:
    """Anything that `wrap` takes or returns, ready to be attacked on these float images.

    Args:
        reuse: Whether a wrapped model's last traces may serve, if they give its present outputs.
            That cannot show a change of the backward pass alone, so no reported figure rests on it.
    """
    model = opened(model)
    if isinstance(model, WrappedModel):
        model = model.attacked(images, batch_size, reuse)
    elif not isinstance(model, Classifier):
        model = _attacked(*parts_of(model), images.shape[1:], batch_size)
    return model.replace(batch_size=batch_size).checked_on(images)


def _attacked(
    source: TensorSource, preprocessing: Preprocessing, shape: tuple[int, ...], batch_size: int
) -> Classifier:
    # The probes come first, since they build a model that was never called.
    found, fast = (
        Classifier.of(source, preprocessing, shape, batch_size).in_float32(),
        source.fast(),
    )
    is_faithful = found.source.agrees_with(fast, found.first_inputs())
    return dataclasses.replace(found, rewritten=fast if is_faithful else None).checked()


def classifier_in_training(model: keras.Model, image_shape: tuple[int, ...]) -> Classifier:
    """A wrapped model is trained as what it has become: a Keras model that returns logits."""
    source, logits = KerasSource(model), Preprocessing(returns="logits")
    stated = logits if isinstance(model, WrappedModel) else Preprocessing()
    try:
        found = Classifier.of(source, stated, image_shape)
    except UnclearOutput as error:
        if error.last_operation != "weighted blend":
            raise
        # Training would not keep a dense layer's output within [0, 1].
        found = Classifier.of(source, logits, image_shape)
        found = dataclasses.replace(found, guessed=(*found.guessed, "returns"))
    is_copyable = source.is_copyable(found.first_inputs())
    return dataclasses.replace(found, is_copyable=is_copyable).checked()
