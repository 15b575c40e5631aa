"""The error for a caller's mistake."""

import difflib
from collections.abc import Collection
from numbers import Integral


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy."""


def require_choice(argument: str, value: object, choices: Collection[str]) -> None:
    """Raises unless `value` is one of `choices`, pointing at the nearest."""
    if isinstance(value, str) and value in choices:
        return
    nearest = difflib.get_close_matches(str(value), list(choices), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"`{argument}` must be one of {', '.join(choices)}; got {value!r}.{hint}")


def require_count(argument: str, value: object, minimum: int = 1) -> None:
    """Raises unless `value` is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"`{argument}` must be an integer of at least {minimum}; got {value!r}.")


def brief(error: BaseException) -> str:
    """One line of another library's message, which may run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Keras puts the cause after its own heading, in bold.
    causes = [
        line.replace("\x1b[1m", "").replace("\x1b[0m", "") for line in lines if "\x1b" in line
    ]
    return [*causes, *lines, type(error).__name__][0][:200].rstrip(".")
