"""Suites of attacks, the worst case for each example, and checks for masked gradients."""
