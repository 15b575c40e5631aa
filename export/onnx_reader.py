"""Runs an ONNX file in ONNX Runtime, without TensorFlow."""

from pathlib import Path

import numpy as np
import onnxruntime

from export.metadata import Metadata
from export.runner import LoadedModel, checked_image_shape, in_batches, logits_name

_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(float16)": "float16"}


def read(path: Path) -> LoadedModel:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors arrive as exceptions.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    metadata = Metadata.from_properties(session.get_modelmeta().custom_metadata_map, path)
    inputs = session.get_inputs()
    shape = checked_image_shape(
        path, [(each.shape, _DTYPES.get(each.type, each.type)) for each in inputs]
    )
    name, dtype = inputs[0].name, _DTYPES[inputs[0].type]
    output = logits_name(path, [each.name for each in session.get_outputs()])

    def run(images: np.ndarray) -> np.ndarray:
        return session.run([output], {name: images.astype(dtype, copy=False)})[0]

    return LoadedModel("onnx", path, metadata, shape, in_batches(run, shape, inputs[0].shape[0]))
