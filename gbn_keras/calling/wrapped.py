"""`gbn.wrap`, and the way from anything that serves as a model to its `Classifier`."""

import dataclasses
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from gbn_core.errors import InputError
from gbn_core.layout import declared_image_shape, fits
from gbn_core.locating import locate_model
from gbn_core.output_type import UnclearOutput
from gbn_core.predictor import BATCH_SIZE, describe_guesses
from gbn_core.preprocessing import Preprocessing
from gbn_core.source import Shape
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling.classifier import Classifier
from gbn_keras.calling.files import open_as
from gbn_keras.calling.functions import FunctionSource
from gbn_keras.calling.keras_model import SIDE_FOR_ANY_SIZE, KerasSource, first_shape
from gbn_keras.calling.measuring import measuring
from gbn_keras.calling.source import TensorSource
from gbn_keras.inputs import checked_images, unit_range
from gbn_keras.layers.routing import current_routing

# In one batch of images. A ResNet-50's backward pass then takes about 1 GB on a CPU.
MOST_VALUES_ON_CPU, MOST_VALUES = 2**21, 2**24


def wrap(
    model: Any,
    scale: float | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    channels_first: bool | None = None,
    output: str | int | None = None,
    returns: str | None = None,
    bgr: bool | None = None,
    class_names: Sequence[str] | None = None,
    trust: bool = False,
) -> keras.Model:
    """Any model as a Keras model from channels-last images in [0, 1] to float32 logits.

    One output becomes two classes, and radii stay on the [0, 1] scale. What is left as None is
    found out and printed, or refused if it cannot be told. The result keeps what attacks compile
    for it while that still fits it, so several attacks are quicker than on the bare model.

    Args:
        model: A Keras model, a `torch.nn.Module`, a function, the path of a model's file, or
            `"hf:OWNER/NAME"`. It is not copied, so training the result trains it.
        scale: The model is given `(images * scale - mean) / std`. Without all three, it gets what
            its config or its input's type implies, or else the images as they are.
        mean: A number, or one for each channel.
        std: The same.
        channels_first: By default read from the input's shape; True for a PyTorch module.
        output: The name or index of one of several outputs.
        returns: `"logits"`, `"probabilities"` or `"log-probabilities"`.
        bgr: Whether the model takes blue first. `mean` and `std` are then in that order too.
        class_names: In the order of the outputs. By default those that its file stores.
        trust: Whether to open a file that may touch other files or run code.
    """
    arguments: Any = (scale, mean, std, channels_first, output, returns, bgr)
    wrapped = WrappedModel(model, Preprocessing(*arguments), class_names, trust, tells_guesses=True)
    if (shape := image_shape_of(wrapped)) is not None and None not in shape:
        wrapped.build((None, *shape))
    return wrapped


@dataclasses.dataclass(eq=False)
class _Kept:
    """A wrapped model's classifiers by image shape. Keras would try to save a bare dictionary."""

    called: dict[tuple[int, ...], Classifier] = dataclasses.field(default_factory=dict)
    attacked: dict[tuple[int, ...], Classifier] = dataclasses.field(default_factory=dict)


@keras.saving.register_keras_serializable("gbn_keras")
class WrappedModel(keras.Model):
    """What `wrap` returns.

    Attributes:
        model: The Keras model inside, if there is one.
        class_names: In the order of the logits, if they are known.
    """

    model: keras.Layer | None
    source: TensorSource
    class_names: tuple[str, ...] | None

    def __init__(
        self,
        model: Any,
        preprocessing: Preprocessing,
        class_names: Sequence[str] | None = None,
        trust: bool = False,
        tells_guesses: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "wrapped", **kwargs, "dtype": "float32", "autocast": False})
        if not isinstance(trust, bool):
            raise InputError(f"`trust` is True or False; got {trust!r}.")
        if not isinstance(class_names, list | tuple | np.ndarray | None):
            raise InputError(f"`class_names` must be a list of names; got {class_names!r}.")
        stored, self._are_names_given = None, class_names is not None
        if isinstance(model, str | os.PathLike):
            model, metadata = open_as(*locate_model(model), trust)
            stored = metadata.class_names
        if isinstance(model, WrappedModel):
            if not preprocessing.stated.items() <= {"scale": 1, "returns": "logits"}.items():
                raise InputError(
                    "This model is wrapped already, so it takes images in [0, 1] and returns "
                    "logits. Use it as it is, or wrap the original."
                )
            stored = stored or model.class_names
            model, preprocessing = model.model or model.source, model.preprocessing
        self.class_names = stored if class_names is None else tuple(map(str, class_names))
        self.model = model if isinstance(model, keras.Layer) else None
        self.source = model if isinstance(model, TensorSource) else _source(model)
        self.preprocessing, self.tells_guesses = preprocessing, tells_guesses
        self._kept = _Kept()

    @property
    def input_shape(self) -> tuple[int | None, ...] | None:
        return (shape := image_shape_of(self)) and (None, *shape)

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
                classifier = Classifier.built(self.source, self.preprocessing, shape)
            self._check_names(classifier)
            guesses = describe_guesses(classifier.summary())
            if self.tells_guesses and guesses and not kept:
                print(guesses, file=sys.stderr)
            kept[shape] = classifier
        return kept[shape]

    def _check_names(self, classifier: Classifier) -> None:
        if self._are_names_given and len(self.class_names or ()) != classifier.num_classes:
            raise InputError(
                f"{self.source.name} has {classifier.num_classes} classes, and "
                f"{len(self.class_names or ())} class names were given. Give one for each class."
            )

    def attacked(self, images: np.ndarray, batch_size: int, reuse: bool) -> Classifier:
        """The model as attacks see it. Its traces read the weights anew at each call."""
        source, shape, route = self.source, images.shape[1:], current_routing()
        is_routed = route.is_forced or route.temperature is not None
        if not source.can_change and not is_routed and shape in self._kept.called:
            return self._kept.called[shape]
        # A model outside the graph follows its owner's changes, so its traces cannot show them.
        reuse = reuse and not is_routed and not source.has_own_backward
        kept = self._kept.attacked.get(shape) if reuse else None
        if kept is None or not kept.still_computes(source, images):
            kept = Classifier.built(source, self.preprocessing, shape, "fast", batch_size)
            self._check_names(kept)
            if reuse and kept.is_differentiable:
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
        wrapped = WrappedModel(model, self.preprocessing, self.class_names, name=self.name)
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
            "class_names": self.class_names and list(self.class_names),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model = keras.saving.deserialize_keras_object(config["model"])
        stated = Preprocessing(**config["convention"])
        return cls(model, stated, config.get("class_names"), name=config["name"])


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


def image_shape_of(model: Any, as_built: bool = False) -> Shape | None:
    """`(height, width, channels)`, with None for any size; None if the model does not tell.

    Args:
        as_built: Whether a model that declares no input goes by the shape it was first called on.
    """
    source, preprocessing = parts_of(model)
    if as_built and isinstance(source, KerasSource) and not getattr(source.model, "inputs", None):
        source = KerasSource(source.model)
        source.input_shape = first_shape(source.model)
    seen = [shape for shape in getattr(model, "seen_shapes", ()) if as_built and len(shape) == 3]
    return declared_image_shape(source, preprocessing.channels_first) or next(iter(seen), None)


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
    model, most = opened(model), MOST_VALUES_ON_CPU if backend.uses_cpu_kernels() else MOST_VALUES
    # Attacks pad their batches to such sizes.
    batch_size = min(batch_size, 2 ** int(math.log2(max(most // math.prod(images.shape[1:]), 1))))
    if isinstance(model, WrappedModel):
        model = model.attacked(images, batch_size, reuse)
    elif not isinstance(model, Classifier):
        model = Classifier.built(*parts_of(model), images.shape[1:], "fast", batch_size)
    return model.replace(batch_size=batch_size).checked_on(images)


def classifier_in_training(model: keras.Model, image_shape: tuple[int, ...]) -> Classifier:
    """A wrapped model is trained as what it has become: a Keras model that returns logits."""
    source, logits = KerasSource(model), Preprocessing(returns="logits")
    if source.takes_bytes:
        raise InputError(f"{source.name} takes uint8 inputs. Train gbn.wrap(model) in its place.")
    stated = logits if isinstance(model, WrappedModel) else Preprocessing()
    try:
        found = Classifier.built(source, stated, image_shape)
    except UnclearOutput as error:
        if error.last_operation != "weighted blend":
            raise
        # Training would not keep a dense layer's output within [0, 1].
        found = Classifier.built(source, logits, image_shape)
        found = dataclasses.replace(found, guessed=(*found.guessed, "returns"))
    return dataclasses.replace(found, is_copyable=source.is_copyable(found.first_inputs()))
