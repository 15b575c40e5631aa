"""`settings.json`: what was last asked of an `--out` folder, and whether that is finished.

Whether the folder is of the same model and images is for its record to say.
"""

import hashlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gbn_core import migrations
from gbn_core.destination import write_text
from gbn_core.errors import InputError
from training import folders

if TYPE_CHECKING:
    from gbn_keras.evaluation.evaluate import Task
    from training.data import Split

SETTINGS, REPORT, _RECORD = "settings.json", "report.json", "record.json"
# The report is last, since it marks a folder as whole.
_RESULTS = ("report.html", "images.csv", "curves.png", "adversarial.npz", REPORT)


def may_hold_an_evaluation(folder: Path) -> bool:
    names = {path.name for path in folders.contents(folder)}
    return SETTINGS in names or all(name.startswith("record.") for name in names)


def file_digest(*paths: Path) -> str:
    digest = hashlib.sha256()
    files = (
        sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path] for path in paths
    )
    for file in itertools.chain(*files):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def listing_digest(split: "Split") -> str:
    """Of the names and labels alone, since the pixels of a large test set take long to read."""
    listing = json.dumps([split.file_names(), split.labels.tolist()])
    return hashlib.sha256(listing.encode()).hexdigest()


def _read_json(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged. Restore it, or choose another --out.") from error


def read_report(folder: Path) -> dict[str, Any] | None:
    stored = _read_json(folder / REPORT)
    return None if stored is None else migrations.current_report(stored)


def data_rules(folder: Path, of_run: int | None) -> int:
    """Work begun by an earlier release or by `gbn.evaluate` keeps the first release's images.

    Args:
        of_run: Those of the run that is evaluated, whose record may have been copied here.
    """
    if (stored := _read_json(folder / SETTINGS)) is not None:
        return migrations.data_rules_of_evaluation(stored)
    rules = migrations.DataRules
    if (folder / _RECORD).is_file():
        return of_run or int(rules.FIRST_RELEASE)
    return int(rules.CURRENT)


def finds_out(folder: Path) -> bool:
    """Work that was begun without a search for its preprocessing keeps its images and that."""
    stored = _read_json(folder / SETTINGS)
    return not (folder / _RECORD).is_file() if stored is None else "finds_out" in stored


def is_finished(folder: Path, wanted: dict[str, Any]) -> bool:
    """Whether the folder has the report that these settings would give."""
    report = read_report(folder)
    if report is None or _read_json(folder / SETTINGS) != wanted | {"is_finished": True}:
        return False
    is_cut_short = any(each["lacking"] == "time" for each in report["untried"])
    return not is_cut_short and report["test_clean"] is not None


def claim(folder: Path, wanted: dict[str, Any], digest_of_first: Callable[[int], str]) -> None:
    """Marks a new folder before its record begins, so that a kill cannot hide its data rules."""
    folders.remove_drafts(folder)
    if (folder / _RECORD).is_file():
        return
    if (stored := _read_json(folder / SETTINGS)) is None:
        write(folder, wanted, is_finished=False)
        return
    count = min((read_report(folder) or wanted).get("examples", 0), wanted["examples"])
    if changed := migrations.differences_without_record(
        stored, wanted["model"], lambda: digest_of_first(count)
    ):
        raise InputError(
            f"{folder} holds an evaluation that differs in {', '.join(changed)}. "
            "Choose another --out."
        )


def write(folder: Path, wanted: dict[str, Any], is_finished: bool) -> None:
    write_text(folder / SETTINGS, json.dumps(wanted | {"is_finished": is_finished}, indent=2))


def set_aside_unless_continued(folder: Path, task: "Task") -> None:
    """Moves a report to `earlier-N` if the new one will not be a fuller answer to its question."""
    from gbn_keras.evaluation.suites import SUITES

    if (report := read_report(folder)) is None:
        return
    suite = SUITES.get(report["suite"])
    radii = {norm: each["radius"] for norm, each in report["norms"].items()}
    asked = report.get("suite_version"), radii, report["seed"], report.get("eight_bit", False)
    if asked == (suite and suite.version, task.threat.radii, task.seed, task.eight_bit):
        return
    names = (folder / f"earlier-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not (name / REPORT).exists())
    aside.mkdir(exist_ok=True)
    for name in _RESULTS:
        if (folder / name).exists():
            (folder / name).replace(aside / name)
