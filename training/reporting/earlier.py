"""Takes over the examples of a folder that has no record, as the first release left them."""

import contextlib
import zipfile
from pathlib import Path

import numpy as np

from gbn_keras.evaluation.case import Case
from training.recipes.schema import NORMS
from training.reporting.sharing import unpack

JOURNAL = "evaluation"
_DAMAGE = (OSError, zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError, IndexError)


def adopt_examples(folder: Path, case: Case) -> None:
    """Each is verified again. A damaged file only means that its images are attacked anew."""
    count = len(case.labels)
    for path in sorted((folder / JOURNAL).glob("*.npz")):
        with contextlib.suppress(*_DAMAGE):
            [(name, finding)] = unpack(path.read_bytes()).items()
            # The name is NORM-STAGE-NUMBER-DIGEST-START.
            norm, _, stage = name.rsplit("-", 3)[0].partition("-")
            kept = finding.rows < count
            case.offer(norm, stage, finding.rows[kept], finding.images[kept])
    for path in sorted(folder.glob("earlier-*/adversarial.npz")):
        with contextlib.suppress(*_DAMAGE), np.load(path) as arrays:
            for norm in (norm for norm in NORMS if norm in arrays):
                rows = np.flatnonzero(arrays[f"{norm}_broken"][:count])
                rows = rows[case.is_correct[rows]]
                case.offer(norm, "earlier", rows, arrays[norm].reshape(len(arrays[norm]), -1)[rows])
