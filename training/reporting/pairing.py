"""Whether two models differ, from their results on the very same images."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from gbn_core.errors import InputError


class Pairing(NamedTuple):
    """Against the best row, in the union (or, without attacks, when clean)."""

    ahead: int  # images on which the best row does better
    behind: int
    p_value: float


def survivals(folder: Path, examples: int) -> np.ndarray | None:
    """For each image, whether it counts; None for a report from before `images.csv`."""
    path = folder / "images.csv"
    if not path.is_file():
        return None
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            rows = sorted(csv.DictReader(stream), key=lambda row: int(row["index"]))
        if len(rows) != examples:
            raise ValueError(f"{len(rows)} rows for {examples} images")
        return np.array(
            [
                row["label"] == row["predicted"]
                and all(int(row[key]) for key in row if key.endswith("_survives"))
                for row in rows
            ]
        )
    except (ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or remove it.") from error


def paired(best: np.ndarray, other: np.ndarray) -> Pairing:
    """From each image's share of seeds that it survives.

    For single runs it is McNemar's exact test. Shares get its form for clustered pairs (Durkalski
    et al., 2003): a mean of seeds is more often a little behind one equally good run than ahead.
    """
    gaps = best.astype(float) - other
    gaps = gaps[abs(gaps) > 1e-9]
    ahead, behind = int((gaps > 0).sum()), int((gaps < 0).sum())
    if not len(gaps):
        p_value = 1.0
    elif np.allclose(abs(gaps), abs(gaps[0])):
        p_value = stats.binomtest(ahead, len(gaps)).pvalue
    else:
        p_value = stats.chi2.sf(gaps.sum() ** 2 / np.square(gaps).sum(), df=1)
    return Pairing(ahead, behind, float(p_value))
