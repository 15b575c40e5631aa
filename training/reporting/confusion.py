"""Confusion matrices that stay legible for any number of classes."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from gbn_keras import Report

MOST_CLASSES, MOST_COLUMNS = 12, 18


class Confusion(NamedTuple):
    """
    Attributes:
        columns: The answers that are shown.
        rows: For each true class that is shown, its counts under `columns` and then of all others.
        is_whole: Whether it shows every image under its own answer.
    """

    columns: list[int]
    rows: dict[int, list[int]]
    is_whole: bool


def confusion(labels: np.ndarray, answers: np.ndarray) -> Confusion:
    """Of too many classes, those with the most mistakes, and the answers that these got most."""
    pairs = Counter(zip(labels.tolist(), answers.tolist(), strict=True))
    mistakes = Counter(labels[labels != answers].tolist())
    present = sorted({each for pair in pairs for each in pair})
    if is_whole := len(present) <= MOST_CLASSES:
        shown, columns = sorted(set(labels.tolist())), present
    else:
        shown = sorted(
            label for label, _ in (mistakes or Counter(labels.tolist())).most_common(MOST_CLASSES)
        )
        given = Counter(answers[np.isin(labels, shown)].tolist())
        own = [label for label in shown if label in given]
        others = [answer for answer, _ in given.most_common() if answer not in own]
        columns = (own + others)[:MOST_COLUMNS]
    rows = {label: [pairs[label, answer] for answer in columns] for label in shown}
    for label, counts in rows.items():
        counts.append(int((labels == label).sum()) - sum(counts))
    return Confusion(columns, rows, is_whole)


def answers_under_attack(report: Report) -> np.ndarray:
    """Each image's answer for its smallest example, by share of the radius; else the clean one."""
    shares = [report.smallest_radius[norm] / report.radii[norm] for norm in report.survives]
    weakest = np.where(list(report.survives.values()), np.inf, shares).argmin(0)
    answers = np.array([report.predictions[norm] for norm in report.survives])
    attacked = answers[weakest, np.arange(report.examples)]
    return np.where(report.is_correct, attacked, report.predictions["clean"])
