"""Train and evaluate image classifiers that resist l1, l2 and linf attacks at once."""

import os

# TensorFlow reads this on import, and leaves oneDNN off on some CPUs where it pays.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

from gbn_keras import analysis, attacks, methods, models
from gbn_keras.attacks.victim import BlackBox
from gbn_keras.errors import InputError
from gbn_keras.evaluation.evaluate import evaluate
from gbn_keras.evaluation.report import Report
from gbn_keras.fitting.model import AdversarialModel
from gbn_keras.layers.conversion import convert
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.gates import SharedGate
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.layers.routing import routing
from gbn_keras.threat import ThreatModel

__version__ = "0.1.0"

__all__ = [
    "AdversarialModel",
    "BlackBox",
    "GatedBatchNormalization",
    "InputError",
    "ModeNormalization",
    "Report",
    "SharedGate",
    "ThreatModel",
    "analysis",
    "attacks",
    "convert",
    "evaluate",
    "methods",
    "models",
    "routing",
]
