"""Users' text in the cells of a CSV file."""


def as_cell(text: str) -> str:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
