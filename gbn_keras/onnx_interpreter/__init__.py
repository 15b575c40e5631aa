"""Runs an ONNX graph in `keras.ops`, which gives it gradients."""

from gbn_keras.onnx_interpreter.program import Program
from gbn_keras.onnx_interpreter.values import Untranslatable

__all__ = ["Program", "Untranslatable"]
