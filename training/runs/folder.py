"""Decides what a run folder is to hold: a new run, or more of the one that is there."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gbn_core.destination import write_text
from gbn_core.errors import InputError
from gbn_core.migrations import (
    DataRules,
    implied_method_options,
    is_file_of_removed_model,
    is_former_name,
)
from gbn_core.names import DENSE_L1, NORMS
from training import folders
from training.recipes import Recipe, from_toml, left_to_the_clock, overridden, read_recipe, to_toml
from training.recipes.variants import keys_for

CONFIG = "config.toml"
# They improve from release to release, and a run keeps the version that it began with.
_IMPROVING_RECIPES = ("default", "first-run", "pretrained-cifar10")
_BESIDE_TRAINING = ("seed", "suite", "examples")
# The report comes first: it is what marks a run as finished.
RESULTS = (
    "report.json", "report.html", "model.keras", "model.onnx", "saved_model", "evaluation",
    "analysis", "images.csv", "record.json", "record.sqlite", "record.sqlite-journal",
)  # fmt: skip


def has_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def stored_recipe(folder: Path) -> Recipe:
    return read_recipe(folder / CONFIG, has_run=True)


def refuse_if_taken(folder: Path, resume: bool) -> None:
    if not folders.contents(folder) or (resume and has_run(folder)):
        return
    if has_run(folder):
        raise InputError(f"{folder} holds another run. Choose another --out, or add --resume.")
    raise InputError(f"{folder} is not empty and holds no run. Choose another --out.")


@contextlib.contextmanager
def claimed(folder: Path, recipe: Recipe) -> Iterator[None]:
    """Records a new run at once, so that it resumes after a kill while it is still starting.

    If its input is refused before the first checkpoint, the record goes again.
    """
    is_new = not has_run(folder)
    if is_new:
        store_recipe(folder, recipe)
    try:
        yield
    except ValueError:
        if is_new and not any(folder.rglob("checkpoints")):
            (folder / CONFIG).unlink()
        raise


def recipe_for(folder: Path, name: str | None, flags: dict[str, Any]) -> Recipe | None:
    """The recipe to run, or None if the folder already holds its results."""
    if has_run(folder):
        stored = stored_recipe(folder)
        if not name or (name in _IMPROVING_RECIPES and stored.version < read_recipe(name).version):
            return remaining(folder, overridden(stored, flags))
    # The first run's short attacks are tuned for its own method, model and radii alone.
    is_bare = all(value is None or key in _BESIDE_TRAINING for key, value in flags.items())
    if name or flags.get("data") is None:
        base = read_recipe(name or ("first-run" if is_bare else "default"))
    else:
        base = from_toml("", "an empty recipe")
    wanted = overridden(base, flags | {"data_rules": DataRules.CURRENT.value})
    # A finished plan, as in a run's config.toml, is repeated and not made again.
    if wanted.to_fit is None or flags.get("minutes"):
        wanted = left_to_the_clock(wanted, flags)
    return remaining(folder, wanted)


def remaining(folder: Path, wanted: Recipe) -> Recipe | None:
    """`wanted`, if the folder's run agrees with it; None if that run is finished."""
    if not has_run(folder):
        return wanted
    stored = stored_recipe(folder)
    if is_former_name(stored.model, wanted.model):
        wanted = wanted.model_copy(update={"model": stored.model})
    if wanted.method == "auto" != stored.method and not wanted.sweep:
        wanted = wanted.model_copy(update={**keys_for(wanted, stored.method), "with_method": None})
    # What was chosen, or the machine settled, when the run began stays as it is.
    chosen_options = DENSE_L1 if wanted.choose else {}
    settled = _left_open(wanted)
    settled += [key for key in wanted.to_fit or () if key not in (stored.to_fit or ())]
    to_fit = stored.to_fit if "to_fit" in settled else wanted.to_fit
    still_open = stored.to_fit or ()
    to_fit = to_fit and [key for key in still_open if key in (*to_fit, "validate_every")]
    kept = {key: getattr(stored, key) for key in settled}
    # The defaults of a sweep that is still open must not come to look like its own keys.
    kept = {key: value for key, value in kept.items() if value != getattr(wanted, key)}
    wanted = wanted.model_copy(update=kept | {"to_fit": to_fit})
    if wanted.epochs > stored.epochs and wanted.to_fit and not wanted.sweep:
        # The minutes were for the shorter run, and would leave nothing for the attacks.
        wanted = wanted.model_copy(update={"to_fit": []})
    options = _resolved_options(wanted)
    if _resolved_options(stored) in (options, chosen_options | options):
        wanted = wanted.model_copy(update={"method_options": stored.method_options})
    changes = [
        f"{key} ({before} to {getattr(wanted, key)})"
        for key, before in stored
        if before != getattr(wanted, key)
        and key not in ("checkpoint_minutes", "to_fit")
        and not (key == "sweep" and before and wanted.sweep)  # Each run checks its own settings.
        and not (key == "model" and is_file_of_removed_model(before, wanted.model))
        and not (key == "epochs" and wanted.epochs > before)
    ]
    if changes:
        raise InputError(
            f"Cannot resume {folder} with changed settings: {', '.join(changes)}. Only --epochs "
            "may grow. Leave them as they were, or choose another --out."
        )
    is_finished = (folder / "report.json").is_file() and wanted.epochs == stored.epochs
    return None if is_finished else wanted


def _resolved_options(recipe: Recipe) -> dict[str, Any]:
    return implied_method_options(recipe.method, recipe.data_rules) | recipe.method_options


def _left_open(wanted: Recipe) -> list[str]:
    keys = ["choose", "data_rules", *wanted.auto_keys]
    keys += [key for key in ("resize", "precision") if getattr(wanted, key) in (None, "auto")]
    if wanted.auto_keys:
        keys += [key for key in ("image_size", "gated_layers") if getattr(wanted, key) is None]
    if "method" in wanted.auto_keys:
        keys += [key for key in ("attack", "tied_share") if not getattr(wanted, key)]
    if not wanted.choose:
        return keys
    # Naming one radius names the whole threat.
    stated = {*wanted.stated(), *(NORMS if wanted.radii else ())}
    return [*keys, *(Recipe.model_fields.keys() - stated)]


def store_recipe(folder: Path, recipe: Recipe) -> None:
    """Writes `config.toml`. The results of a shorter run move aside first."""
    folders.remove_drafts(folder)
    if has_run(folder) and (before := stored_recipe(folder).epochs) < recipe.epochs:
        present = [folder / name for name in RESULTS if (folder / name).exists()]
        if present:
            names = (f"after-{before}-epochs" + "+" * count for count in itertools.count())
            aside = next(folder / name for name in names if not (folder / name).exists())
            aside.mkdir()
            for path in present:
                path.rename(aside / path.name)
    write_text(folder / CONFIG, to_toml(recipe))
