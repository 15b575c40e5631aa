"""Stored files: their format versions, and users' text in them."""

from gbn_core.errors import InputError


def require_known_format(source: object, version: object, newest: int) -> None:
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{source} has format {version}, and this release reads up to format {newest}. "
            "Upgrade gbn-keras."
        )


def as_cell(text: str) -> str:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
