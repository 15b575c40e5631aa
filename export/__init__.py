"""`gbn_keras.export` under its first name, and its command. Importing this loads no TensorFlow."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gbn_keras.export import to_onnx, to_saved_model

__all__ = ["to_onnx", "to_saved_model"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'export' has no attribute {name!r}")
    from gbn_keras import export

    return getattr(export, name)
