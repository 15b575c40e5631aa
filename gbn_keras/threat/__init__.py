"""What an attacker may do: the threat model, and the geometry of each norm."""

from gbn_keras.threat.model import ThreatModel

__all__ = ["ThreatModel"]
