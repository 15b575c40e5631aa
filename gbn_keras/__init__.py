"""Train and evaluate image classifiers that resist l1, l2 and linf attacks at once."""

from gbn_core.environment import set_tensorflow_defaults

set_tensorflow_defaults()

from gbn_core.errors import InputError
from gbn_keras import analysis, attacks, export, gradients, methods, models
from gbn_keras.calling.functions import BlackBox
from gbn_keras.calling.wrapped import wrap
from gbn_keras.certificates.certify import certify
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
    "certify",
    "convert",
    "evaluate",
    "export",
    "gradients",
    "methods",
    "models",
    "routing",
    "wrap",
]
