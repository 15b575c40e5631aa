"""Opens a command's MODEL argument. An ONNX file is run without TensorFlow."""

import argparse
import dataclasses
import functools
import math
from os import PathLike
from pathlib import Path
from typing import Any

from gbn_cli.arguments import import_modules, preprocessing_of
from gbn_cli.class_file import read_classes
from gbn_core.layout import declared_image_shape
from gbn_core.locating import Kind, is_pretrained, locate_model, naming_damage
from gbn_core.metadata import Metadata
from gbn_core.predictor import Predictor
from gbn_core.preprocessing import Preprocessing
from gbn_core.source import Shape, Source

BATCH_SIZE, MOST_VALUES = 64, 2**21
_UNSTATED = Preprocessing()


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """An opened model.

    Attributes:
        kind: The form that it was stored in.
        path: The file or SavedModel folder. For a run folder, its `model.keras`.
        metadata: What was stored with it; empty for other people's files.
        image_shape: `(height, width, channels)`, with None for what the model leaves open.
        is_packaged: Whether it was named as `pretrained:NAME`.
        is_wrapped: Whether its file holds a result of `gbn.wrap`, with the preprocessing inside.
    """

    kind: Kind
    path: Path
    metadata: Metadata
    image_shape: Shape
    source: Source
    preprocessing: Preprocessing
    opened: Any = None
    is_packaged: bool = False
    is_wrapped: bool = False

    @property
    def is_from_a_run(self) -> bool:
        """Whether `gbn-train` made it, which always stores the resize rule."""
        return self.metadata.is_stored and self.metadata.resize_rule is not None

    @property
    def is_trained_here(self) -> bool:
        """Whether this project trained it, in a run or from Python."""
        return bool(self.is_from_a_run or self.metadata.threat or self.metadata.gating)

    @property
    def states_preprocessing(self) -> bool:
        """Whether its file says what it takes. An input of bytes only hints at that."""
        is_of_bytes = self.source.takes_bytes or self.source.quantizes_input
        is_configured = self.source.preprocessing.has_values and not is_of_bytes
        return self.metadata.is_stored or is_configured or self.is_wrapped

    def files(self) -> list[Path]:
        """What it was read from, the main file or folder first."""
        return self.source.files() if hasattr(self.source, "files") else [self.path]

    @functools.cached_property
    def function(self) -> Any:
        """The classifier for the library: the bare Keras model, unless something was stated."""
        from gbn_keras.calling.wrapped import WrappedModel

        is_complete = isinstance(self.opened, WrappedModel) or not self.preprocessing.stated
        if self.kind == "keras" and is_complete:
            return self.opened
        return WrappedModel(self.path if self.opened is None else self.opened, self.preprocessing)

    def predictor(self, image_shape: tuple[int, ...]) -> Predictor:
        batch_size = min(max(MOST_VALUES // math.prod(image_shape), 1), BATCH_SIZE)
        return Predictor.of(self.source, self.preprocessing, image_shape, batch_size)


def model_of(arguments: argparse.Namespace) -> LoadedModel:
    """Opens what `add_model_arguments` has parsed. `--classes` replaces any stored names."""
    names = read_classes(arguments.classes) if arguments.classes else None
    preprocessing = preprocessing_of(arguments)
    import_modules(arguments.imports)
    model = load_model(arguments.model, preprocessing, arguments.trust)
    metadata = dataclasses.replace(model.metadata, class_names=names or model.metadata.class_names)
    return dataclasses.replace(model, metadata=metadata)


def load_model(
    path: str | PathLike[str], preprocessing: Preprocessing = _UNSTATED, trust: bool = False
) -> LoadedModel:
    is_packaged, (kind, path) = is_pretrained(path), locate_model(path)
    if kind == "onnx":
        from gbn_core.onnx_file import OnnxFile

        with naming_damage(path):
            file = OnnxFile(path)
        declared = declared_image_shape(file, preprocessing.channels_first) or (None,) * 3
        return LoadedModel(kind, path, file.metadata, declared, file, preprocessing)

    import keras

    from gbn_keras.calling.files import open_as
    from gbn_keras.calling.keras_file import classifier_in, describe
    from gbn_keras.calling.wrapped import WrappedModel, image_shape_of

    opened, metadata = open_as(kind, path, trust)
    if isinstance(opened, keras.Layer):
        opened, metadata = classifier_in(opened), describe(opened, metadata)[1]
    wrapped = WrappedModel(opened, preprocessing)
    source = wrapped.source.in_float32()
    shape: Any = image_shape_of(wrapped, as_built=True) or (None,) * 3
    if preprocessing.channels_first is not None and None not in shape:
        metadata = dataclasses.replace(metadata, image_shape=shape)
    origin = is_packaged, isinstance(opened, WrappedModel)
    return LoadedModel(kind, path, metadata, shape, source, wrapped.preprocessing, opened, *origin)
