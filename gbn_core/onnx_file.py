"""Runs an ONNX file in ONNX Runtime."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from gbn_core.errors import InputError
from gbn_core.last_operation import IMAGES, Describe, LastOperation, last_operation_of
from gbn_core.metadata import Metadata, marked_gates
from gbn_core.published import class_names_in, config_beside, processor_settings
from gbn_core.source import Source

_DTYPES = {
    "tensor(float)": "float32", "tensor(double)": "float64", "tensor(float16)": "float16",
    "tensor(uint8)": "uint8",
}  # fmt: skip


def session_for(model: Path | bytes, is_optimized: bool = True) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors arrive as exceptions.
    # Its idle threads would otherwise take the cores from the attacks.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not is_optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def may_hold_weights(model: Path, file: Path) -> bool:
    """By ONNX Runtime's rule, which allows the links that model caches are made of."""
    return any(map(file.resolve().is_relative_to, (model.parent.resolve(), model.resolve().parent)))


def describer(nodes: list[onnx.NodeProto], images: str) -> Describe:
    """For a graph whose values go by their names."""
    makers = {name: node for node in nodes for name in node.output}

    def describe(name: str) -> tuple[str, list[str]]:
        if name in makers:
            return makers[name].op_type, list(makers[name].input)
        return IMAGES if name == images else "Constant", []

    return describe


class OnnxFile(Source):
    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path.absolute()
        try:
            self._session = session_for(path)
        except Exception:  # ONNX Runtime's errors share no narrower class.
            self._require_weights()
            raise
        properties = self._session.get_modelmeta().custom_metadata_map
        self.metadata = Metadata.from_properties(properties, path)
        self.marked_gates = marked_gates(properties, path)
        inputs = self._session.get_inputs()
        self.declare([(each.shape, _DTYPES.get(each.type, each.type)) for each in inputs])
        self.input_name, self.input_dtype = inputs[0].name, _DTYPES[inputs[0].type]
        # These scale by the range of the whole batch, so an answer would depend on other images.
        if not self.fixed_batch and any("DynamicQuantize" in e.op_type for e in self.nodes()):
            self.fixed_batch = 1
        self.usually_channels_first = False if self.metadata.is_stored else None
        self.known_returns = "logits" if self.metadata.is_stored else None
        if not self.metadata.is_stored:
            self._read_published(properties)

    def _require_weights(self) -> None:
        for file in self.files()[1:]:
            if not file.is_file():
                raise InputError(f"{self.name} keeps weights in {file}, which is missing.")
            if not may_hold_weights(self.path, file):
                raise InputError(
                    f"{self.name} keeps weights in {file}, which leads out of its folder, to "
                    f"{file.resolve()}. ONNX Runtime reads no such file. Put a copy or a hard link "
                    "in its place, as `dvc unprotect` does."
                )

    def _read_published(self, properties: dict[str, str]) -> None:
        self.metadata = Metadata(class_names_in(properties))
        if self.input_name != "pixel_values":  # Then a config beside it is another model's.
            return
        config = config_beside(self.path, "preprocessor_config.json")
        self.preprocessing, side, rule = processor_settings(config)
        self.usually_channels_first = True
        self.metadata = dataclasses.replace(
            self.metadata,
            class_names=self.metadata.class_names
            or class_names_in(config_beside(self.path, "config.json")),
            resize_rule=rule,
            image_shape=(side, side, 3) if side and None in (self.input_shape or ())[1:] else None,
        )

    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        feed = {self.input_name: inputs.astype(self.input_dtype, copy=False)}
        pairs = zip(self._session.get_outputs(), self._session.run(None, feed), strict=True)
        return {output.name: value for output, value in pairs if isinstance(value, np.ndarray)}

    def _graph(self) -> onnx.GraphProto:
        return onnx.load(self.path, "protobuf", load_external_data=False).graph

    def nodes(self) -> list[onnx.NodeProto]:
        return list(self._graph().node)

    def files(self) -> list[Path]:
        """Itself, and those that hold its weights."""
        entries = (entry for each in self._graph().initializer for entry in each.external_data)
        names = {entry.value for entry in entries if entry.key == "location"}
        return [self.path, *(self.path.parent / name for name in sorted(names))]

    def last_operation(self, inputs: np.ndarray, output: str) -> LastOperation:
        return last_operation_of(output, describer(self.nodes(), self.input_name))
