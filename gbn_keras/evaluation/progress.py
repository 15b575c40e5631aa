"""An evaluation's progress bar."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm


@contextlib.contextmanager
def progress_bar(is_shown: bool) -> Iterator[Callable[[str, float, float], None]]:
    """Yields a function of the current attack, the work done, and the most work that is left."""
    is_terminal = sys.stderr.isatty()
    layout = "Attacking {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
    started = time.monotonic()
    with tqdm(
        total=1.0,
        disable=not is_shown,
        bar_format=layout,
        mininterval=0.2 if is_terminal else 10,
        miniters=0,
    ) as bar:

        def show(label: str, done: float, left: float) -> None:
            remaining = tqdm.format_interval((time.monotonic() - started) * left / max(done, 1))
            bar.set_postfix_str(f"at most about {remaining} left, {label}", refresh=False)
            bar.update(max(done / max(done + left, 1) - bar.n, 0))

        yield show
        if is_shown:
            bar.set_postfix_str("done", refresh=False)
            bar.n = 1.0
