import os
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# As gbn_keras does, but here Keras is imported first. Other kernels than the commands' would round
# differently.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Thread pools that compete for the same cores are slower than one thread each.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import keras
import pytest


@pytest.fixture(autouse=True)
def seeded_float32():
    keras.utils.set_random_seed(0)
    if torch := sys.modules.get("torch"):  # Keras seeds it only as its own backend.
        torch.manual_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
