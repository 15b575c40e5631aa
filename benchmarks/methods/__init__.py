"""Compares the training methods with each other."""
