"""Says what was found in a data set, and what was left out."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from training.cells import csv_text, one_line
from training.data.resizing import describe_resize
from training.data.split import Data

_CLASSES_SHOWN = 20
_REASONS_SHOWN = 12
_NAMES_SHOWN = 5
_LONGEST_NAME = 100


def describe_data(data: Data) -> str:
    """Returns a few lines, however large the data set. `left_out_table` has every name."""
    lines = [data.layout, *_classes(data), describe_resize(data), *data.notes, *_left_out(data)]
    return "\n".join(filter(None, lines))


def left_out_table(data: Data) -> str:
    """Returns a CSV of everything that was left out, and why."""
    rows = [map(one_line, row) for row in sorted(data.left_out.items())]
    return csv_text([("file", "reason"), *rows])


def _classes(data: Data) -> list[str]:
    count = len(data.class_names)
    splits = {"training": data.train, "test": data.test} if len(data.train) else {"test": data.test}
    sizes = np.stack([np.bincount(split.labels, minlength=count) for split in splits.values()], 1)
    totals = " and ".join(f"{len(split):,} {side}" for side, split in splits.items())
    order = np.flatnonzero(sizes.any(axis=1))
    shown, others = order[:_CLASSES_SHOWN], order[_CLASSES_SHOWN:]
    part = f"{len(order):,} of " if len(order) < count else ""
    lines = [f"{totals} images in {part}{count:,} {'class' if count == 1 else 'classes'}:"]
    for label in shown:
        counts = ", ".join(f"{n:,} {side}" for n, side in zip(sizes[label], splits, strict=True))
        lines.append(f"  {_shortened(data.class_names[label])}: {counts}")
    if len(others):
        each = sizes[others].sum(axis=1)
        span = " to ".join(f"{n:,}" for n in sorted({each.min(), each.max()}))
        lines.append(
            f"  and {len(others):,} more, with {span} {'image' if span == '1' else 'images'} each"
        )
    return lines


def _left_out(data: Data) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in sorted(data.left_out.items()):
        by_reason[reason].append(name)
    groups = sorted(by_reason.items(), key=lambda group: -len(group[1]))
    lines = [
        f"Left out, {one_line(reason)} ({len(names):,}): {_listed(names)}"
        for reason, names in groups[:_REASONS_SHOWN]
    ]
    if others := [name for _, names in groups[_REASONS_SHOWN:] for name in names]:
        lines.append(f"Left out for other reasons ({len(others):,}): {_listed(others)}")
    return lines


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(_shortened, names[:_NAMES_SHOWN])) + more


def _shortened(name: str) -> str:
    return one_line(name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}")
