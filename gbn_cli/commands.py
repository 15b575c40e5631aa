"""Parses a command's arguments, and turns its errors into one message and an exit status."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from gbn_core.environment import set_tensorflow_defaults
from gbn_core.errors import InputError

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?,?")


class Failure(RuntimeError):
    """The work could not go on, through no fault of its input. The message says what is kept."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class Parser(argparse.ArgumentParser):
    """Reports a wrong argument as one message, like every other mistake."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(prog=name, description=description, allow_abbrev=False)
        self._lists: set[str] = set()

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Joins the numbers of a list, so that a file's name may follow them."""
        words: list[str] = []
        for word in sys.argv[1:] if args is None else args:
            if words and words[-1].partition("=")[0] in self._lists and _NUMBER.fullmatch(word):
                words[-1] += ("," if "=" in words[-1] else "=") + word
            else:
                words.append(word)
        return super().parse_args(words, namespace)

    def add_number_list(self, flag: str, **options: Any) -> None:
        def numbers(text: str) -> list[float]:
            return [float(part) for part in text.split(",") if part]

        self._lists.add(flag)
        self.add_argument(flag, type=numbers, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def run_command(
    parser: Parser, work: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> int:
    """Runs `work` on the parsed arguments, and returns the exit status: 2 for a user's mistake."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    set_tensorflow_defaults()
    try:
        work(parser.parse_args(argv))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (Failure, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status if isinstance(error, Failure) else 1
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    return 0
