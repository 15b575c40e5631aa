"""A TFLite file as a source: its interpreter verifies, and a copy in ONNX gives the gradients."""

import functools
import logging
import re
import tempfile
import threading
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from tf2onnx.tflite.Model import Model

from gbn_core.errors import brief
from gbn_core.last_operation import LastOperation
from gbn_core.locating import untrusted
from gbn_core.metadata import Metadata
from gbn_core.preprocessing import USUAL_PREPROCESSING, Preprocessing
from gbn_keras.backend import Tensor
from gbn_keras.calling.onnx_model import OnnxSource
from gbn_keras.calling.source import Answer, Query, TensorSource, digest_of

OPSET, MOST_LABEL_BYTES = 17, 2**24
# How far an input's calibrated range may be from a usual one, as a share of that range.
CALIBRATION_SLACK = 0.3


class TfliteSource(TensorSource):
    is_thread_safe = is_translation = True
    can_change = False

    def __init__(self, path: Path, trust: bool = False) -> None:
        self.name, self._content, self._lock = str(path), path.read_bytes(), threading.Lock()
        model = Model.GetRootAsModel(self._content, 0)
        codes = (model.OperatorCodes(at).CustomCode() for at in range(model.OperatorCodesLength()))
        if not trust and any(code and code.startswith(b"Flex") for code in codes):
            raise untrusted(path, "calls into TensorFlow, which can touch files or run code")
        with warnings.catch_warnings(action="ignore"):  # It advertises its successor.
            self._interpreter = tf.lite.Interpreter(model_content=self._content)
        inputs = self._interpreter.get_input_details()
        self.declare(
            [
                (each["shape_signature"].tolist(), "float32" if _step(each) else _dtype(each).name)
                for each in inputs
            ]
        )
        [self._input] = inputs
        self._outputs = self._interpreter.get_output_details()
        self._shape: tuple[int, ...] | None = None
        tensors = self._interpreter.get_tensor_details()
        self.is_approximate = any(_dtype(each) in (np.int8, np.uint8) for each in tensors)
        self.metadata = Metadata(_packed_names(path))
        if _step(self._input):
            self.quantizes_input, self.preprocessing = True, _calibrated_for(self._input)

    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        if self.quantizes_input:
            (step, zero), limits = self._input["quantization"], np.iinfo(_dtype(self._input))
            inputs = np.clip(np.rint(inputs / np.float32(step)) + zero, limits.min, limits.max)
        interpreter, index = self._interpreter, self._input["index"]
        with self._lock:
            if inputs.shape != self._shape:
                interpreter.resize_tensor_input(index, inputs.shape)
                interpreter.allocate_tensors()
                self._shape = inputs.shape
            interpreter.set_tensor(index, inputs.astype(_dtype(self._input)))
            interpreter.invoke()
            return {
                each["name"]: _dequantized(each, interpreter.get_tensor(each["index"]))
                for each in self._outputs
            }

    @functools.cached_property
    def _copy(self) -> OnnxSource | str:
        """Or why there is none."""
        self._folder = tempfile.TemporaryDirectory()
        original, copy = (Path(self._folder.name, name) for name in ("model.tflite", "model.onnx"))
        log = logging.getLogger("tf2onnx")
        level = log.level
        log.setLevel(logging.CRITICAL)
        try:
            original.write_bytes(self._content)
            with warnings.catch_warnings(action="ignore"):
                model = tf2onnx.convert.from_tflite(str(original), opset=OPSET)[0]
            _with_float_ends(model.graph, [self._input, *self._outputs])
            onnx.save(model, copy)
            return OnnxSource(copy)
        except MemoryError:
            raise
        except Exception as error:  # The file runs, so this is no reason to refuse it.
            return f"it could not be converted to ONNX ({brief(error)})"
        finally:
            log.setLevel(level)

    def call(self, inputs: Tensor, query: Query) -> Answer:
        return self._copy.call(inputs, query)  # type: ignore[union-attr]

    def gradient_obstacle(self, inputs: np.ndarray, query: Query) -> str | None:
        copy = self._copy
        return copy if isinstance(copy, str) else copy.gradient_obstacle(inputs, query)

    def last_operation(self, inputs: np.ndarray, output: str) -> LastOperation:
        copy = self._copy
        return "unknown" if isinstance(copy, str) else copy.last_operation(inputs, output)

    def digest(self) -> str:
        return digest_of([np.frombuffer(self._content, "uint8")])


def _packed_names(path: Path) -> tuple[str, ...] | None:
    """TFLite's tools append a zip archive with a list of labels, or one for each language."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        lists = [name for name in archive.namelist() if re.search(r"label.*\.txt$", name, re.I)]
        if not lists:
            return None
        with archive.open(min(lists, key=len)) as member:
            text = member.read(MOST_LABEL_BYTES).decode("utf-8-sig", "replace")
    return tuple(line.strip() for line in text.rstrip().splitlines()) or None


def _dtype(tensor: dict[str, Any]) -> np.dtype:
    return np.dtype(tensor["dtype"])


def _step(tensor: dict[str, Any]) -> float:
    """Between two levels of a quantised tensor; 0 for any other."""
    return tensor["quantization"][0] if _dtype(tensor).kind in "iu" else 0


def _dequantized(tensor: dict[str, Any], values: np.ndarray) -> np.ndarray:
    step, zero = _step(tensor), tensor["quantization"][1]
    return (values.astype("float32") - zero) * step if step else values


def _calibrated_for(tensor: dict[str, Any]) -> Preprocessing:
    """The usual preprocessing whose range a quantised input spans, if there is one."""
    limits = np.iinfo(_dtype(tensor))
    spanned = _dequantized(tensor, np.array([limits.min, limits.max]))
    for usual in USUAL_PREPROCESSING.values():
        black, white = usual.standardized(np.array([[0, 0, 0], [1, 1, 1]], "float32"))
        ends = np.array([black.min(), white.max()])
        if np.abs(spanned - ends).sum() <= CALIBRATION_SLACK * np.ptp(ends):
            return usual
    return Preprocessing()


def _with_float_ends(graph: onnx.GraphProto, tensors: list[dict[str, Any]]) -> None:
    """Makes the graph quantise its own input, and give floats for its quantised outputs."""
    ends = {value.name: value for value in (*graph.input, *graph.output)}
    for tensor in filter(_step, tensors):
        name, (step, zero) = tensor["name"], tensor["quantization"]
        levels, settings = f"{name}/levels", [f"{name}/step", f"{name}/zero"]
        for names in (names for node in graph.node for names in (node.input, node.output)):
            names[:] = [levels if each == name else each for each in names]
        values = np.array(step, "float32"), np.array(zero, _dtype(tensor))
        graph.initializer.extend(map(onnx.numpy_helper.from_array, values, settings))
        ends[name].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        if tensor is tensors[0]:
            graph.node.insert(
                0, onnx.helper.make_node("QuantizeLinear", [name, *settings], [levels])
            )
        else:
            graph.node.append(
                onnx.helper.make_node("DequantizeLinear", [levels, *settings], [name])
            )
