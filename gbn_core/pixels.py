"""The range of an image's values."""

# Resizing and colour conversion leave values this far outside [0, 1]. They are clipped.
ROUNDING = 1e-4
