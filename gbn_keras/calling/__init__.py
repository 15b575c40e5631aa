"""Calls any model on tensors. `gbn_core.caller` decides how; each framework has a module here."""
