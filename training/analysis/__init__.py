"""Runs `gbn.analysis` on a run's model, and draws what it returns."""
