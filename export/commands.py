"""What all commands share. It imports no TensorFlow, so that `--help` answers at once."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from export.quiet import importing_quietly


class UsageError(ValueError):
    """A mistake in a command's input. The message names the cause and the remedy."""


class Failure(RuntimeError):
    """The work could not go on, through no fault of its input. The message says what is kept."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class Parser(argparse.ArgumentParser):
    """Reports a wrong argument as one message, like every other mistake."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(prog=name, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def run_command(
    parser: Parser, work: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> int:
    """Runs `work` on the parsed arguments, and returns the exit status: 2 for a user's mistake."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    try:
        wants_notices = os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0"
        with contextlib.nullcontext() if wants_notices else importing_quietly():
            work(parser.parse_args(argv))
    except ValueError as error:
        if not _is_mistake(error):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (Failure, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status if isinstance(error, Failure) else 1
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    return 0


def _is_mistake(error: ValueError) -> bool:
    if isinstance(error, UsageError):
        return True
    from gbn_keras import InputError

    return isinstance(error, InputError)
