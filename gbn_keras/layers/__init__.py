"""Normalization layers, their gates, and the routing between them."""
