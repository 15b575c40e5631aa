"""Programs import `InputError` from here too."""

from gbn_core.errors import InputError

__all__ = ["InputError"]
