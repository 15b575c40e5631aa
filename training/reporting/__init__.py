"""Evaluations on disk: their settings, their reports, and comparisons between them."""
