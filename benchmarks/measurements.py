"""Remembers each measurement in a file, so that a benchmark can be resumed.

Several processes may share the file, each with measurements of its own.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from gbn_core.destination import write_text


class Results:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.known = self._stored()

    def get(self, key: str, measure: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self.known:
            self.known[key] = measure(*arguments)
            print(f"{key}: {self.known[key]!s:.300}", file=sys.stderr, flush=True)
            if self.path:
                with FileLock(self.path.with_suffix(".lock")):
                    self.known = self._stored() | self.known
                    write_text(self.path, json.dumps(self.known, indent=1, sort_keys=True) + "\n")
        return self.known[key]

    def _stored(self) -> dict[str, Any]:
        return json.loads(self.path.read_text()) if self.path and self.path.exists() else {}
