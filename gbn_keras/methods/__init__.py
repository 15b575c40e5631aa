"""Training methods. Pass one, or its name, to `AdversarialModel(method=...)`."""

from gbn_core import names
from gbn_keras.methods.abs import ABS
from gbn_keras.methods.avg import AVG
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.certified import Certified
from gbn_keras.methods.eat import EAT
from gbn_keras.methods.fast import Fast, FastGBN
from gbn_keras.methods.gbn import GBN
from gbn_keras.methods.gbn_hardened import HardenedGBN
from gbn_keras.methods.max import MAX
from gbn_keras.methods.mbn import MBN
from gbn_keras.methods.mn import MN
from gbn_keras.methods.msd import MSD
from gbn_keras.methods.pat import PAT
from gbn_keras.methods.pgd import PGD
from gbn_keras.methods.ramp import RAMP
from gbn_keras.methods.step import Step
from gbn_keras.methods.trades import TRADES
from gbn_keras.methods.vanilla import Vanilla

METHODS: dict[str, type[Method]] = {name: globals()[kind] for name, kind in names.METHODS.items()}

__all__ = [
    "ABS",
    "AVG",
    "EAT",
    "GBN",
    "MAX",
    "MBN",
    "METHODS",
    "MN",
    "MSD",
    "PAT",
    "PGD",
    "RAMP",
    "TRADES",
    "Certified",
    "Examples",
    "Fast",
    "FastGBN",
    "HardenedGBN",
    "Method",
    "Step",
    "Vanilla",
]
