"""Settings that TensorFlow reads as it starts. The user's own come first."""

import os
import sys


def set_tensorflow_defaults() -> None:
    # TensorFlow leaves oneDNN off on some CPUs where it pays. Once it is loaded, it has decided.
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Otherwise it takes a GPU's whole memory, and leaves none to PyTorch or to a second run.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
