"""The steps of an export: trace, write, check, and only then give the file its name."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from gbn_core import certified
from gbn_core.destination import require_free, staged
from gbn_core.errors import InputError
from gbn_core.metadata import Metadata
from gbn_core.predictor import Predictor, describe_guesses
from gbn_core.preprocessing import Preprocessing
from gbn_keras.calling.files import open_as
from gbn_keras.calling.keras_file import describe
from gbn_keras.calling.measuring import measuring
from gbn_keras.export import parity
from gbn_keras.threat import ThreatModel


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
    left out. One output `z`, with or without a sigmoid, becomes the two logits `[0, z]`. A
    model with a proof gets a second output, `"certified_radii"`, in the order l1, l2, linf.

    Args:
        classifier: A Keras model, bare or from `gbn.wrap`, or an `AdversarialModel`.
        path: Where to write. It must not exist.
        class_names: One for each logit.
        threat: A `ThreatModel` or its `radii`. By default an `AdversarialModel`'s own.
        resize_rule: How images are brought to the classifier's size.

    Returns:
        The path written.

    Raises:
        InputError: Naming the cause and the remedy. No file is left.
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
    # These need TensorFlow and ONNX, which the rest of the library does not.
    from gbn_keras.export import culprit, onnx_writer, saved_model, tracing

    classifier, metadata = describe(model, metadata)
    if kind == "onnx":
        onnx_writer.require_small_enough(classifier)
    with measuring(classifier):
        trace = tracing.trace_logits(classifier, metadata)
    if None not in (shape := tuple(trace.function.inputs[0].shape[1:])):
        metadata = dataclasses.replace(metadata, image_shape=shape)
    with staged(path) as draft:
        if kind == "onnx":
            try:
                onnx_writer.write(tracing.inlined(trace), draft, metadata)
            except onnx_writer.Unconvertible as error:
                raise culprit.of_conversion(error, classifier) from error
        else:
            saved_model.write(trace.function, draft, metadata)
        if trace.proof:
            certified.seal(draft)
        with tracing.on_cpu():
            try:
                source, shape = open_as(kind, draft)[0], trace.probes.shape[1:]
                export = Predictor.of(source, Preprocessing(), shape)
                parity.require_agreement(
                    export.predict_logits,
                    trace.classifier,
                    trace.probes,
                    trace.logits,
                    trace.outputs,
                )
                if trace.proof:
                    parity.require_same_radii(export, trace.proof, trace.probes)
            except InputError as error:
                if kind != "onnx":
                    raise
                raise culprit.of_check(error, classifier, draft) from error
    summary = trace.classifier.summary()
    # Several logits give the same classes whatever their type. One output does not.
    is_plain = summary["returns"] == "logits" and trace.classifier.output_type.width > 1
    if summary["guessed"] and not (is_plain and summary["guessed"] == ["returns"]):
        print(describe_guesses(summary), file=sys.stderr)
    return path


def _metadata(class_names: Iterable[str] | None, threat: Any, resize_rule: str | None) -> Metadata:
    if isinstance(class_names, str):
        raise InputError(f"`class_names` must be a list of names; got the string {class_names!r}.")
    if not isinstance(resize_rule, str | None):
        raise InputError(f"`resize_rule` must be a string; got {resize_rule!r}.")
    if isinstance(threat, Mapping) and set(threat) <= {"l1", "l2", "linf"}:
        threat = ThreatModel(**threat)
    if not isinstance(threat, ThreatModel | None):
        raise InputError(f"`threat` must be like gbn.ThreatModel(linf=8/255); got {threat!r}.")
    return Metadata(
        class_names=None if class_names is None else tuple(map(str, class_names)),
        threat=None if threat is None else threat.radii,
        resize_rule=resize_rule,
    )
