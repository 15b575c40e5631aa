"""Remembers each measurement in a file, so that a benchmark can be resumed.

Several processes may share the file, each with measurements of its own.
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from gbn_core.destination import write_text

Json = dict[str, Any]


class Results:
    """Measurements by key. It refuses a file that was made with other `settings`."""

    def __init__(self, path: Path | None, settings: Json | None = None) -> None:
        self.path = path
        self.known = self._stored()
        if settings and self.known and self.known.get("settings") != settings:
            raise SystemExit(
                f"{path} was made with {json.dumps(self.known.get('settings'))}, and this run has "
                f"{json.dumps(settings)}. Delete it, or keep this run's results elsewhere."
            )
        if settings:
            self.known["settings"] = settings

    def get(self, key: str, measure: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self.known:
            self.known[key] = measure(*arguments)
            print(f"{key}: {self.known[key]!s:.300}", file=sys.stderr, flush=True)
            if self.path:
                with FileLock(self.path.with_suffix(".lock")):
                    self.known = self._stored() | self.known
                    write_text(self.path, json.dumps(self.known, indent=1, sort_keys=True) + "\n")
        return self.known[key]

    def _stored(self) -> Json:
        return json.loads(self.path.read_text()) if self.path and self.path.exists() else {}


def grouped(results: Json) -> dict[str, Json]:
    """Turns the keys `GROUP/MEMBER` into `{GROUP: {MEMBER: measurement}}`."""
    groups: dict[str, Json] = defaultdict(dict)
    for key, measurement in results.items():
        if key != "settings":
            group, member = key.rsplit("/", 1)
            groups[group][member] = measurement
    return dict(groups)


def suite_versions(*names: str) -> dict[str, int]:
    from gbn_keras.evaluation.suites import SUITES  # The tables are built without TensorFlow.

    return {name: SUITES[name].version for name in names}


def image_count(text: str) -> int:
    """The type of an `--examples` flag."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)
