"""The steps of an export: trace, write, check, and only then give the file its name."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from export.commands import UsageError
from export.destination import require_free, staged
from export.metadata import Metadata


def to_onnx(
    classifier: Any,
    path: str | PathLike[str],
    *,
    class_names: Iterable[str] | None = None,
    threat: Any = None,
    resize_rule: str | None = None,
) -> Path:
    """Writes a float32 ONNX file from `"images"` to `"logits"`, for any batch size.

    The file is run in ONNX Runtime, and is kept only if it agrees with Keras. A final softmax is
    left out. One output `z`, with or without a sigmoid, becomes the two logits `[0, z]`.

    Args:
        classifier: A Keras model of channels-last images in [0, 1], or an `AdversarialModel`.
        path: Where to write. It must not exist.
        class_names: One for each logit.
        threat: A `ThreatModel` or its `radii`. By default an `AdversarialModel`'s own.
        resize_rule: How images are brought to the classifier's size.

    Returns:
        The path written.

    Raises:
        ValueError: Naming the cause and the remedy. No file is left.
    """
    return export_as("onnx", classifier, path, _metadata(class_names, threat, resize_rule))


def to_saved_model(
    classifier: Any,
    path: str | PathLike[str],
    *,
    class_names: Iterable[str] | None = None,
    threat: Any = None,
    resize_rule: str | None = None,
) -> Path:
    """Like `to_onnx`, but writes a SavedModel folder.

    Its `serving_default` signature maps `"images"` to `"logits"`, and its `serve` function maps a
    tensor to a tensor.
    """
    return export_as("saved_model", classifier, path, _metadata(class_names, threat, resize_rule))


def export_as(
    kind: Literal["onnx", "saved_model"],
    model: Any,
    path: str | PathLike[str],
    metadata: Metadata,
) -> Path:
    """Exports with given metadata. What that leaves open is read from the model."""
    path = Path(path)
    require_free(path)
    from export import classifiers, onnx_writer, parity, saved_model, tracing
    from export.loading import open_as

    classifier, metadata = classifiers.describe(model, metadata)
    if kind == "onnx":
        onnx_writer.require_small_enough(classifier)
    trace = tracing.trace_logits(classifier, metadata)
    write = onnx_writer.write if kind == "onnx" else saved_model.write
    with staged(path) as draft:
        write(trace.function, draft, metadata)
        with tracing.on_cpu():
            parity.require_agreement(open_as(kind, draft).predict, trace.probes, trace.logits)
    return path


def _metadata(class_names: Iterable[str] | None, threat: Any, resize_rule: str | None) -> Metadata:
    from gbn_keras import ThreatModel

    if isinstance(class_names, str):
        raise UsageError(f"`class_names` must be a list of names; got the string {class_names!r}.")
    if not isinstance(resize_rule, str | None):
        raise UsageError(f"`resize_rule` must be a string; got {resize_rule!r}.")
    if isinstance(threat, Mapping) and set(threat) <= {"l1", "l2", "linf"}:
        threat = ThreatModel(**threat)
    if not isinstance(threat, ThreatModel | None):
        raise UsageError(f"`threat` must be like gbn.ThreatModel(linf=8/255); got {threat!r}.")
    return Metadata(
        class_names=None if class_names is None else tuple(map(str, class_names)),
        threat=None if threat is None else threat.radii,
        resize_rule=resize_rule,
    )
