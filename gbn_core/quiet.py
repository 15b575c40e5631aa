"""Keeps TensorFlow's notices off the screen as it loads. No setting reaches them."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

# A process of its own, so that the last words of an import that aborts still get out.
_FILTER = r"""
import re, sys
for line in sys.stdin.buffer:
    if not re.match(rb"I\d{4} |WARNING: All log messages before|To enable the following ins", line):
        sys.stderr.buffer.write(line)
        sys.stderr.buffer.flush()
"""


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    """Drops native code's informational lines from standard error. All else passes."""
    command = [sys.executable, "-I", "-S", "-c", _FILTER]
    sys.stderr.flush()
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as sieve:
        assert sieve.stdin is not None
        real = os.dup(2)
        os.dup2(sieve.stdin.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(real, 2)
            os.close(real)


class _QuietFinder:
    """Commands import TensorFlow late, from many places, or not at all."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "tensorflow":
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is not None:
            spec.loader.exec_module = without_notices()(spec.loader.exec_module)
        return spec


@contextlib.contextmanager
def importing_quietly() -> Iterator[None]:
    finder = _QuietFinder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
