"""Evaluations on disk: their journal, their reports, and comparisons between them."""
