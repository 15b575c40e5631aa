"""Opens a command's MODEL argument. An ONNX file is run without TensorFlow."""

import dataclasses
import functools
from os import PathLike
from pathlib import Path
from typing import Any

from gbn_core.layout import declared_image_shape
from gbn_core.locating import Kind, locate_model, naming_damage
from gbn_core.metadata import Metadata
from gbn_core.predictor import Predictor
from gbn_core.preprocessing import Preprocessing
from gbn_core.source import Shape, Source

BATCH_SIZE = 64
_UNSTATED = Preprocessing()


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """An opened model.

    Attributes:
        kind: The form that it was stored in.
        path: The file or SavedModel folder. For a run folder, its `model.keras`.
        metadata: What was stored with it; empty for other people's files.
        image_shape: `(height, width, channels)`, with None for what the model leaves open.
    """

    kind: Kind
    path: Path
    metadata: Metadata
    image_shape: Shape
    source: Source
    preprocessing: Preprocessing
    opened: Any = None

    @functools.cached_property
    def function(self) -> Any:
        """The classifier for the library: the bare Keras model, unless something was stated."""
        from gbn_keras.calling.wrapped import WrappedModel

        is_complete = isinstance(self.opened, WrappedModel) or not self.preprocessing.stated
        if self.kind == "keras" and is_complete:
            return self.opened
        return WrappedModel(self.path if self.opened is None else self.opened, self.preprocessing)

    def predictor(self, image_shape: tuple[int, ...]) -> Predictor:
        return Predictor.of(self.source, self.preprocessing, image_shape, BATCH_SIZE)


def load_model(path: str | PathLike[str], preprocessing: Preprocessing = _UNSTATED) -> LoadedModel:
    kind, path = locate_model(path)
    if kind == "onnx":
        from gbn_core.onnx_file import OnnxFile

        with naming_damage(path):
            file = OnnxFile(path)
        declared = declared_image_shape(file, preprocessing.channels_first) or (None,) * 3
        return LoadedModel(kind, path, file.metadata, declared, file, preprocessing)

    import keras

    from gbn_keras.calling.files import open_as
    from gbn_keras.calling.keras_file import classifier_in, describe, known_image_shape
    from gbn_keras.calling.wrapped import WrappedModel

    opened, metadata = open_as(kind, path)
    if isinstance(opened, keras.Layer):
        opened, metadata = classifier_in(opened), describe(opened, metadata)[1]
    wrapped = WrappedModel(opened, preprocessing)
    source = wrapped.source.in_float32()
    shape: Any = known_image_shape(wrapped)
    if preprocessing.channels_first is not None and None not in shape:
        metadata = dataclasses.replace(metadata, image_shape=shape)
    return LoadedModel(kind, path, metadata, shape, source, wrapped.preprocessing, opened)
