"""Radii within which a prediction provably cannot change."""
