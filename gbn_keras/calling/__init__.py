"""Calls any model on tensors. `Classifier` does that, and each framework has a source here."""
