"""Writes a classifier as ONNX or as a SavedModel, and checks the result against Keras."""

from gbn_keras.export.writing import to_onnx, to_saved_model

__all__ = ["to_onnx", "to_saved_model"]
