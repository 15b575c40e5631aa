"""Older stored formats, and names that are gone.

The rest of the code calls this where it opens a file. Only the first release's way of reading and
splitting images is elsewhere, in `training.data.first_release`, and `DataRules` says when it holds.
"""

import enum
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from gbn_core.errors import InputError
from gbn_core.names import NORMS
from gbn_core.pixels import FULL_DECODE_CROP


def require_known_format(source: object, version: object, newest: int) -> None:
    """Raises if a later release wrote `source`."""
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{source} has format {version}, and this release reads up to format {newest}. "
            "Upgrade gbn-keras."
        )


# Renamed values, by the key that holds them in a recipe or in a saved method.

_RENAMED = {"suite": {"standard-4": "standard"}, "attack": {"homing": "shrinking-pgd"}}


def current_value(key: str, value: Any) -> Any:
    """Today's name for a stored value of `key`."""
    return _RENAMED.get(key, {}).get(value, value) if isinstance(value, str) else value


def with_current_values(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: current_value(key, value) for key, value in keys.items()}


def former_values(key: str, value: Any) -> list[str]:
    """What older releases called a value of `key`. A sweep's folders are named for their values."""
    return [former for former, current in _RENAMED.get(key, {}).items() if current == value]


# The pretrained models that have left the package.


class _Removed(NamedTuple):
    """
    Attributes:
        former_name: What release 5935fd8 called it.
        same_layers: A model with its layers and metadata, and other weights.
    """

    former_name: str
    same_layers: str


_REMOVED_MODELS = {
    "pretrained:mnist-1": _Removed("mnist-1", "pretrained:mnist"),
    "pretrained:cifar10-1": _Removed(
        "cifar10", str(Path(__file__).with_name("cifar10-1-layers.keras"))
    ),
}


def require_still_packaged(name: str) -> None:
    """Raises for a pretrained model that only older releases hold."""
    if removed := _REMOVED_MODELS.get(f"pretrained:{name}"):
        raise InputError(
            f"The pretrained model {name} is no longer in the package. Use "
            f"{name.removesuffix('-1')}, which is stronger, or get the file from release 5935fd8 "
            "and give it as the model. In a clone: git show "
            f"5935fd8:gbn_keras/models/packaged/{removed.former_name}.keras > {name}.keras"
        )


def model_to_resume_with(model: str) -> str:
    """A recipe's `model`, for a run whose checkpoint will replace every weight."""
    return _REMOVED_MODELS[model].same_layers if model in _REMOVED_MODELS else model


def is_former_name(stored: str, wanted: str) -> bool:
    """Whether a run of a removed model is resumed with the command that began it."""
    removed = _REMOVED_MODELS.get(stored)
    return removed is not None and wanted == f"pretrained:{removed.former_name}"


def is_file_of_removed_model(stored: str, wanted: str) -> bool:
    """Whether a run that named a removed model is now given the file that the error asks for."""
    file = f"{stored.removeprefix('pretrained:')}.keras"
    return stored in _REMOVED_MODELS and PurePath(wanted).name == file


# The architectures that only stored recipes name, as arguments of `preactivated_resnet`.

REMOVED_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "compact_resnet": {
        "stem": (64, 4, 2),
        "widths": (64, 128, 256),
        "blocks": 2,
        "activation": "silu",
    }
}


# Data. A run keeps its images, and a model is never tested on those that it was trained on.


class DataRules(enum.IntEnum):
    """How a data set is read and split. Runs and evaluations store the first two as numbers."""

    # The first release's split, order and pixels, for the work that it began.
    FIRST_RELEASE = 1
    CURRENT = 2
    # Its split alone, which went by the files' names, with today's checks for copies and damage.
    FIRST_SPLIT = 3


def data_rules_for(rules: int, resize_rule: str | None) -> DataRules:
    """A model that the first release trained is known by its resize rule, and keeps its split."""
    if rules == DataRules.CURRENT and resize_rule == FULL_DECODE_CROP:
        return DataRules.FIRST_SPLIT
    return DataRules(rules)


# Recipes.


def current_recipe(keys: Mapping[str, Any], has_run: bool) -> dict[str, Any]:
    """A recipe's keys, in today's format. A malformed value is left for the schema to explain.

    Args:
        has_run: Whether they are read for the run that stored them, and not to start another.
    """
    keys = with_current_values(keys)
    if isinstance(sweep := keys.get("sweep"), dict):
        keys["sweep"] = {
            key: [current_value(key, each) for each in values]
            if isinstance(values, list)
            else values
            for key, values in sweep.items()
        }
    if isinstance(tables := keys.get("with_method"), dict):
        keys["with_method"] = {
            method: with_current_values(table) if isinstance(table, dict) else table
            for method, table in tables.items()
        }
    if keys.get("format") != 1:
        return keys
    # Format 1 chose nothing. A run that exists also keeps the rules that read and split its data.
    kept = (
        {"resize": FULL_DECODE_CROP, "data_rules": DataRules.FIRST_RELEASE.value} if has_run else {}
    )
    for model in _REMOVED_MODELS if has_run else ():
        if is_former_name(model, keys.get("model", "")):
            keys["model"] = model
    return {"choose": False, **kept, **keys, "format": 2}


# What `fast` and `gbn-fast` did before they had these options.
ONE_L1_STEP: dict[str, Any] = {"l1_steps": 1, "highest_spike": 0.5}
_FORMAT_1_OPTIONS = {"ramp": {"projection": True}, "fast": ONE_L1_STEP, "gbn-fast": ONE_L1_STEP}


def implied_method_options(method: str, data_rules: int) -> dict[str, Any]:
    """The runs and sweeps that were begun with format 1 keep the defaults of their time."""
    return _FORMAT_1_OPTIONS.get(method, {}) if data_rules == DataRules.FIRST_RELEASE else {}


# Checkpoints and saved `AdversarialModel`s. Both hold the training state part by part.

# Where the variables begin that a part has gained. They stay 0 until training fills them.
_FIRST_NEWER_VARIABLE = {"gate_tally": 0, "guard": -3}


def variables_in_older_files(part: str, variables: Sequence[Any]) -> Sequence[Any]:
    """Those of a part's variables that every release has stored."""
    return variables[: _FIRST_NEWER_VARIABLE.get(part)]


def load_older_part(part: str, variables: Sequence[Any], store: Any) -> bool:
    """Loads a part from an older `.keras` file's store, and says whether it was such a one."""
    older = variables_in_older_files(part, variables)
    if len(store.keys()) != len(older):
        return False
    for index, variable in enumerate(older):
        variable.assign(store[str(index)])
    return True


def current_checkpoint(
    arrays: Mapping[str, Any], version: int, keys: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """A checkpoint's arrays under today's keys, with None for those that it is too old to have.

    Args:
        keys: Today's, for each part of the state, in the order of its variables.
    """
    if version == 1:  # It numbered each part's variables, also the optimizers'.
        renamed = {f"{part}/{at}": key for part in keys for at, key in enumerate(keys[part])}
        arrays = {renamed.get(key, key): array for key, array in arrays.items()}
    optional = {key for own in keys.values() for key in own}
    for part, own in keys.items():
        optional.difference_update(variables_in_older_files(part, own))
    return dict.fromkeys(optional) | dict(arrays)


# Reports, and the folders of evaluations. An older record needs only today's number in its header:
# its examples count under any suite, and its attempts have keys that no attack of today asks for.

_ADDED_TO_REPORTS: dict[str, Any] = {
    "eight_bit": False,
    "is_complete": True,
    "is_black_box": False,
    "untried": [],
    "unattacked": 0,
    "classes": [],
    "weights": None,
    "test_examples": None,
    "test_clean": None,
    "test_balanced_clean": None,
}
_UNREADABLE = (OSError, zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError, IndexError)


def current_report(report: Mapping[str, Any]) -> dict[str, Any]:
    """A `report.json` with today's keys. It keeps its suite's version, so figures do not mix."""
    warned = any(w.startswith("The model names one class") for w in report.get("warnings", ()))
    report = {**_ADDED_TO_REPORTS, "names_one_class": warned, **report}
    untried = [{"lacking": "time", **each} for each in report["untried"]]
    return report | {"suite": current_value("suite", report.get("suite")), "untried": untried}


def data_rules_of_evaluation(settings: Mapping[str, Any]) -> int:
    """The rules that chose the images of a `settings.json`. The first ones had no number."""
    return settings.get("data_rules") or DataRules.FIRST_RELEASE.value


def differences_without_record(
    settings: Mapping[str, Any], model_digest: str, data_digest: Callable[[], str]
) -> list[str]:
    """How the work differs from that in a folder of the first release, which kept no record."""
    if "release" not in settings:
        return []
    given = {"model": model_digest, "data": data_digest()}
    return [key for key, digest in given.items() if settings.get(key) != digest]


def examples_outside_record(folder: Path) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    """The norm, the attack, the rows and the flat images of what the first release left there.

    None is to be trusted. A damaged file is passed over, since its images are attacked anew.
    """
    for path in sorted(folder.glob("evaluation/*.npz")):
        # An unfinished evaluation had a file for each batch: NORM-STAGE-NUMBER-DIGEST-START.
        norm, _, stage = path.stem.rsplit("-", 3)[0].partition("-")
        if norm in NORMS and (found := _arrays(path, f"{path.stem}/rows", f"{path.stem}/images")):
            yield norm, stage, *found
    for path in sorted(folder.glob("earlier-*/adversarial.npz")):
        for norm in NORMS:
            if found := _arrays(path, f"{norm}_broken", norm):
                is_broken, images = found
                rows = np.flatnonzero(is_broken)
                yield norm, "earlier", rows, images.reshape(len(images), -1)[rows]


def remove_batch_files(folder: Path) -> None:
    """Those of the first release's unfinished evaluation, once the record holds their examples."""
    shutil.rmtree(folder / "evaluation", ignore_errors=True)


def _arrays(path: Path, first: str, second: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Two arrays of one length, if the file has them."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            pair = arrays[first], arrays[second]
        return pair if 0 < len(pair[0]) == len(pair[1]) else None
    except _UNREADABLE:
        return None
