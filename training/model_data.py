"""Loads data the way that an existing model needs it."""

from collections.abc import Sequence

from export.commands import UsageError
from export.loading import LoadedModel
from training.data import RESIZE_RULE, Data, load_data


def image_shape_for(model: LoadedModel) -> tuple[int | None, int | None, int | None]:
    if model.metadata.resize_rule not in (None, RESIZE_RULE):
        raise UsageError(
            f"{model.path} resizes images by the rule {model.metadata.resize_rule}, which this "
            "release does not know. Upgrade gbn-keras."
        )
    return model.metadata.image_shape or model.image_shape


def size_for(model: LoadedModel, size: Sequence[int] | None) -> tuple[int, int] | None:
    """The model's own image size, or else the one that was asked for."""
    wanted = (size[0], size[1]) if size else None
    height, width, _ = image_shape_for(model)
    if not height or not width:
        return wanted
    if wanted not in (None, (height, width)):
        raise UsageError(f"{model.path} takes {height}x{width} images. Leave out --image-size.")
    return height, width


def data_for(
    source: str, size: Sequence[int] | None, model: LoadedModel | None, need_train: bool = True
) -> Data:
    if model is None:
        return load_data(source, (size[0], size[1]) if size else None)
    return load_data(
        source,
        size_for(model, size),
        channels=image_shape_for(model)[2],
        class_names=model.metadata.class_names,
        need_train=need_train,
    )
