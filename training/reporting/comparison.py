"""Reads finished runs, and groups those that differ only in their seed."""

import csv
import json
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from gbn_core.errors import InputError
from gbn_core.migrations import current_report, require_known_format
from training.recipes import Recipe, read_recipe, sweep_runs
from training.reporting.pairing import Pairing, paired, survivals

REPORT_FORMAT = 1
_TEST_FIGURES = ("test_clean", "test_balanced_clean")
_NOT_PART_OF_A_METHOD = {"seed", "checkpoint_minutes", "validate_every", "to_fit"}


@dataclass(frozen=True)
class Run:
    folder: Path
    terms: dict[str, Any]  # must be equal for figures to compare
    examples: int
    accuracies: dict[str, float]  # clean, each norm, union
    weights: int | None
    warnings: int
    seed: int | None
    recipe: dict[str, Any] | None  # None for a folder that holds only an evaluation
    seconds: float | None
    survives: np.ndarray | None
    is_cut_short: bool
    is_complete: bool
    classes: list[dict[str, Any]]  # the report's rows by class
    test_examples: int | None
    test_accuracies: dict[str, float]  # on the whole test set, if the report has them


@dataclass(frozen=True)
class Figure:
    mean: float
    deviation: float | None  # over seeds
    low: float | None  # the 95% interval for the choice of images; a balanced figure has none
    high: float | None


@dataclass(frozen=True)
class Row:
    name: str
    runs: int
    figures: dict[str, Figure]
    weights: int | None
    seconds: float | None
    has_warnings: bool
    shares: np.ndarray | None = None  # of its runs, that each image survives
    pairing: Pairing | None = None


def run_folders(folder: Path) -> list[Path]:
    """A sweep's runs, or else the folder itself."""
    config = folder / "config.toml"
    if not config.is_file() or not (recipe := read_recipe(config)).sweep:
        return [folder]
    runs = [folder / name for name in sweep_runs(recipe)]
    if not all((run / "report.json").is_file() for run in runs):
        raise InputError(
            f"The sweep in {folder} is not finished. Go on with --resume, or name its runs."
        )
    return runs


def read_run(folder: Path) -> Run:
    path, config, history = (
        folder / name for name in ("report.json", "config.toml", "history.csv")
    )
    if not path.is_file():
        raise InputError(f"{folder} has no report.json. Give the folder of a finished run.")
    recipe = read_recipe(config) if config.is_file() else None
    try:
        report = json.loads(path.read_bytes())
        require_known_format(path, report["format"], REPORT_FORMAT)
        report = current_report(report)
        norms = report["norms"]
        shares = {norm: result["accuracy"] for norm, result in norms.items()}
        shares = {"clean": report["clean"], **shares, "union": report["union"]}
        terms = {key: report[key] for key in ("data_digest", "suite", "suite_version", "eight_bit")}
        terms["radii"] = {norm: result["radius"] for norm, result in norms.items()}
        epochs = (
            csv.DictReader(history.read_text("utf-8-sig").splitlines())
            if history.is_file()
            else None
        )
        return Run(
            folder,
            terms,
            report["examples"],
            {name: float(share) for name, share in shares.items() if share is not None},
            report["weights"],
            len(report["warnings"]),
            recipe.seed if recipe else None,
            _settings(recipe) if recipe else None,
            sum(float(epoch["seconds"]) for epoch in epochs) if epochs else None,
            survivals(folder, report["examples"]),
            any(each["lacking"] == "time" for each in report["untried"]),
            report["is_complete"],
            [
                {key: row[key] for key in ("examples", "clean", "union")}
                for row in report["classes"]
            ],
            report["test_examples"],
            {key: float(report[key]) for key in _TEST_FIGURES if report[key] is not None},
        )
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"report.json or history.csv in {folder} is damaged ({error!r}). Restore it."
        ) from error


def _settings(recipe: Recipe) -> dict[str, Any]:
    """With a budget, the counts follow from the clock, and differ from seed to seed."""
    fitted = {"epochs": None, "train_examples": None} if recipe.minutes else {}
    return recipe.model_dump(exclude=_NOT_PART_OF_A_METHOD) | fitted


def ranked_rows(runs: list[Run]) -> list[Row]:
    """Best union first."""
    first = runs[0]
    for run in runs:
        differences = [
            f"{key} ({first.terms[key]!s:.60} against {value!s:.60})"
            for key, value in run.terms.items()
            if value != first.terms[key]
        ]
        if differences:
            raise InputError(
                f"Cannot rank {first.folder} with {run.folder}: they differ in "
                f"{', '.join(differences)}. Evaluate them on the same images, radii and suite."
            )
    groups: dict[str, list[Run]] = {}
    for run in runs:
        key = json.dumps(run.recipe, sort_keys=True) if run.recipe else str(run.folder)
        # The same seed twice says nothing about the spread over seeds.
        while any(other.seed == run.seed for other in groups.get(key, ())):
            key += " again"
        groups.setdefault(key, []).append(run)
    leaders = [group[0] for group in groups.values()]
    columns = [*first.accuracies, *_further_columns(runs)]
    rows = [_row(_name(group[0], leaders), group, columns) for group in groups.values()]
    best, *rest = sorted(rows, key=lambda row: -row.figures.get("union", row.figures["clean"]).mean)
    return [best] + [
        row
        if best.shares is None or row.shares is None
        else replace(row, pairing=paired(best.shares, row.shares))
        for row in rest
    ]


def _name(run: Run, leaders: list[Run]) -> str:
    """The method, and each setting that is not the same for all."""
    if run.recipe is None:
        return str(run.folder)
    recipes = [leader.recipe for leader in leaders if leader.recipe]
    details = [
        "+".join(value) if key == "train_norms" else f"{key}={value}"
        for key, value in run.recipe.items()
        if key != "method"
        and value not in (None, {})
        and any(each[key] != value for each in recipes)
    ]
    return " ".join([run.recipe["method"], *details])


def _further_columns(runs: list[Run]) -> list[str]:
    """Those that every run has, and that add something to the plain figures."""
    first, columns = runs[0], []
    sizes = [row["examples"] for row in first.classes]
    # The attacked images are a sample, in which even equal classes differ by chance.
    is_unequal = len(sizes) > 1 and stats.chisquare(sizes).pvalue < 0.01
    if is_unequal and all(run.classes for run in runs):
        columns += [f"balanced_{name}" for name in ("clean", "union") if name in first.accuracies]
    has_whole = all(
        run.test_accuracies and run.test_examples == first.test_examples for run in runs
    )
    if has_whole and first.test_examples != first.examples:
        gaps = [np.ptp(list(run.test_accuracies.values())) for run in runs]
        columns += list(_TEST_FIGURES) if is_unequal or max(gaps) >= 0.01 else ["test_clean"]
    return columns


def _share(run: Run, column: str) -> float:
    if column.startswith("balanced_"):
        return statistics.fmean(row[column.removeprefix("balanced_")] for row in run.classes)
    return (run.accuracies | run.test_accuracies)[column]


def _figure(runs: list[Run], column: str) -> Figure:
    shares = [_share(run, column) for run in runs]
    mean, deviation = statistics.fmean(shares), statistics.stdev(shares) if len(runs) > 1 else None
    if "balanced" in column:
        return Figure(mean, deviation, None, None)
    examples = runs[0].test_examples if column == "test_clean" else runs[0].examples
    assert examples is not None
    bounds = stats.binomtest(round(mean * examples), examples).proportion_ci()
    return Figure(mean, deviation, bounds.low, bounds.high)


def _row(name: str, runs: list[Run], columns: list[str]) -> Row:
    figures = {column: _figure(runs, column) for column in columns}
    times = [run.seconds for run in runs if run.seconds is not None]
    seconds = statistics.fmean(times) if times else None
    if any(run.is_cut_short for run in runs):
        name += " (time ran out)"
    elif not all(run.is_complete for run in runs):
        name += " (some attacks could not run)"
    known = [run.survives for run in runs if run.survives is not None and not run.is_cut_short]
    by_image = np.mean(known, axis=0) if len(known) == len(runs) else None
    has_warnings = any(run.warnings for run in runs)
    return Row(name, len(runs), figures, runs[0].weights, seconds, has_warnings, by_image)
