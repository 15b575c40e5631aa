"""`settings.json`: which evaluation an `--out` folder holds, and whether it is finished."""

import hashlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gbn_core.destination import write_text
from gbn_core.errors import InputError
from training import folders

if TYPE_CHECKING:
    from training.data import Split

SETTINGS = "settings.json"
_RECORD = "record.json"
# With others of these, the work so far would be of no use. The rest may change.
_FIXED = ("model", "radii", "seed", "imports", "convention", "eight_bit")
_RESULTS = ("report.json", "report.html", "adversarial.npz")


def may_hold_an_evaluation(folder: Path) -> bool:
    names = {path.name for path in folders.contents(folder)}
    return SETTINGS in names or all(name.startswith("record.") for name in names)


def suite_today(name: str, version: int) -> str:
    """The name under which a report's suite now runs."""
    return "standard-4" if (name, version) == ("standard", 4) else name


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


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged. Restore it, or choose another --out.") from error


def data_rules(folder: Path) -> int:
    """1 for work begun by an earlier release or by `gbn.evaluate`, which keeps its images."""
    if (folder / SETTINGS).is_file():
        return read_json(folder / SETTINGS).get("data_rules") or 1
    return 1 if (folder / _RECORD).is_file() else 2


def _is_cut_short(report: dict[str, Any]) -> bool:
    return bool(report.get("untried")) or report.get("test_clean", 0) is None


def claim(folder: Path, wanted: dict[str, Any], digest_of_first: Callable[[int], str]) -> bool:
    """Marks the folder as this evaluation's, and says whether that is finished."""
    if (folder / SETTINGS).is_file():
        stored, has_record = read_json(folder / SETTINGS), (folder / _RECORD).is_file()
        report = read_json(folder / "report.json") if (folder / "report.json").is_file() else None
        if "suite" in stored:
            stored["suite"][0] = suite_today(*stored["suite"])
        changed = [key for key in _FIXED if stored.get(key) != wanted[key]]
        count = stored.get("examples") or (report or wanted)["examples"]
        # The record knows each image, so it can also tell whether fewer are the same ones.
        is_known = count > wanted["examples"] and has_record
        if not is_known and stored.get("data") != digest_of_first(min(count, wanted["examples"])):
            changed.append("data")
        if changed:
            raise InputError(
                f"{folder} holds an evaluation that differs in {', '.join(changed)}. "
                "Choose another --out."
            )
        folders.remove_drafts(folder)
        is_same = all(
            stored.get(key, wanted[key] if key == "examples" else None) == wanted[key]
            for key in wanted
        )
        if report and is_same and stored.get("is_finished", True) and not _is_cut_short(report):
            return True
        if report and not has_record:
            _set_aside(folder)
        if is_known:
            # Nothing is written before the record has accepted the images.
            return False
    write_text(folder / SETTINGS, json.dumps(wanted | {"is_finished": False}, indent=2))
    return False


def finish(folder: Path, wanted: dict[str, Any]) -> None:
    write_text(folder / SETTINGS, json.dumps(wanted | {"is_finished": True}, indent=2))


def _set_aside(folder: Path) -> None:
    """A report without a record could not be made again."""
    names = (folder / f"earlier-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    aside.mkdir()
    for name in _RESULTS:
        if (folder / name).exists():
            (folder / name).rename(aside / name)
