"""An epoch's progress: Keras's bar on a terminal, and a line now and then in a log."""

import sys
import time
from typing import Any

import keras
from tqdm import tqdm

from gbn_keras.fitting.epochs import drop_unmeasured

SECONDS_BETWEEN_LINES = 10.0


class EpochProgress:
    def __init__(self, steps: int, first_step: int, is_shown: bool) -> None:
        is_terminal = sys.stdout.isatty()
        self.steps, self.first_step = steps, first_step
        self.bar = keras.utils.Progbar(steps, verbose=(1 if is_terminal else 2) if is_shown else 0)
        self.writes_lines = is_shown and not is_terminal
        self.began = self.written = time.monotonic()

    def update(self, step: int, logs: dict[str, Any]) -> None:
        drop_unmeasured(logs)
        self._show(step, logs, finalize=False)
        now = time.monotonic()
        if self.writes_lines and step < self.steps and now - self.written >= SECONDS_BETWEEN_LINES:
            left = (now - self.began) / (step - self.first_step) * (self.steps - step)
            print(
                f"{step}/{self.steps} - loss: {float(logs['loss']):.4f} - about "
                f"{tqdm.format_interval(left)} left in this epoch",
                flush=True,
            )
            self.written = now

    def finish(self, logs: dict[str, Any]) -> None:
        self._show(self.steps, logs, finalize=True)

    def _show(self, step: int, logs: dict[str, Any], finalize: bool) -> None:
        self.bar.stateful_metrics.update(logs)
        self.bar.update(step, [(name, float(value)) for name, value in logs.items()], finalize)
