"""The gradients that attacks follow."""
