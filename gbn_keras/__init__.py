"""Train and evaluate image classifiers that resist l1, l2 and linf attacks at once."""

import os

# TensorFlow reads this on import, and leaves oneDNN off on some CPUs where it pays.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

from gbn_keras.errors import InputError
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.gates import SharedGate
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.layers.routing import routing
from gbn_keras.threat import ThreatModel
