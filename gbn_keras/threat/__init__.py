"""What an attacker may do: the threat model, and the geometry of each norm."""

from gbn_keras.threat.l1 import L1
from gbn_keras.threat.l2 import L2
from gbn_keras.threat.linf import Linf
from gbn_keras.threat.model import ThreatModel
from gbn_keras.threat.norm import Norm

NORMS: dict[str, type[Norm]] = {"l1": L1, "l2": L2, "linf": Linf}

__all__ = ["L1", "L2", "NORMS", "Linf", "Norm", "ThreatModel"]
