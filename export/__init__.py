"""Writes a classifier as ONNX or as a SavedModel, and checks the result against Keras.

Importing this package imports no TensorFlow.
"""

from export.writing import to_onnx, to_saved_model

__all__ = ["to_onnx", "to_saved_model"]
