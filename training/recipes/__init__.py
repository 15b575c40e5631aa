"""Reads, overrides and writes recipes. It imports no TensorFlow."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from gbn_core.errors import InputError
from gbn_core.migrations import current_recipe, require_known_format
from gbn_core.names import BACKBONE_KEYS, BACKBONES, NORMS
from training.recipes.schema import FORMAT, NAMED_MODELS, NAMED_WEIGHTS, Recipe
from training.recipes.sweeps import sweep_runs
from training.recipes.validation import validated
from training.recipes.variants import keys_for, named_methods, variant_for

__all__ = [
    "Recipe",
    "from_toml",
    "left_to_the_clock",
    "overridden",
    "packaged_names",
    "read_recipe",
    "sweep_runs",
    "to_toml",
]

MOST_BYTES = 2**20
_FOLDER = Path(__file__).parent
_NAMES = {
    "data": ("mnist-sample",),
    "model": NAMED_MODELS,
    "weights": NAMED_WEIGHTS,
}


def packaged_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def read_recipe(name: str | Path, has_run: bool = False) -> Recipe:
    """A packaged recipe or a TOML file. Paths in a file are relative to its folder.

    `has_run` says that it is read for the run that stored it, and not to start another.
    """
    is_packaged = name in packaged_names()
    path = _FOLDER / f"{name}.toml" if is_packaged else Path(name)
    if path.suffix == ".keras" or path.is_dir():
        raise InputError(
            f"{path} is not a recipe. Give a model with --model, and images with --data."
        )
    if not path.is_file():
        raise InputError(
            f"There is no recipe {name}. Give a TOML file or one of {', '.join(packaged_names())}."
        )
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a recipe. Give a TOML file.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return _anchored(from_toml(text, str(path), has_run), None if is_packaged else path.parent)


def from_toml(text: str, source: str, has_run: bool = False) -> Recipe:
    try:
        keys = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{source} is not valid TOML ({error}). Correct it.") from error
    require_known_format(source, keys.get("format", FORMAT), FORMAT)
    keys = current_recipe(keys, has_run)
    if keys.setdefault("choose", True):
        keys.setdefault("method", "auto")
    recipe = validated(keys, f"In {source}, ")
    sweep_runs(recipe)  # A mistake in the last run should not wait for the others.
    for method in named_methods(recipe):
        variant_for(recipe, method)
    return recipe


def to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps({"format": FORMAT} | recipe.stated())


def overridden(recipe: Recipe, flags: dict[str, Any]) -> Recipe:
    """Naming any radius replaces the whole threat model, and step sizes follow their radius.

    A flag for a key of the sweep takes that key out of it.
    """
    flags = {name: value for name, value in flags.items() if value is not None}
    tables = {}
    is_auto = flags.get("method", recipe.method) == "auto"
    swept = "method" not in flags and (recipe.sweep or {}).get("method")
    if swept := [*(swept or ()), *(named_methods(recipe) if is_auto else ())]:
        # A run whose method is swept or chosen takes its table later, so the flags go into them.
        tables = {
            method: overridden(recipe, flags | {"method": method}).model_dump(
                include=set(own), exclude_none=True
            )
            for method in swept
            if (own := keys_for(recipe, method))
        }
    else:
        recipe = variant_for(recipe, flags.get("method", recipe.method))
    keys = recipe.stated("with_method")
    keys |= {"with_method": tables} if tables else {}
    replaced = flags.keys() | ((*NORMS, "train_radii") if flags.keys() & NORMS else ())
    sweep = {name: values for name, values in keys.pop("sweep", {}).items() if name not in replaced}
    keys = {name: value for name, value in keys.items() if name not in replaced}
    keys |= {"sweep": sweep} if sweep else {}
    if flags.get("model", BACKBONES[0]) not in BACKBONES:
        keys = {name: value for name, value in keys.items() if name not in BACKBONE_KEYS}
    if "to_fit" in keys:
        keys["to_fit"] = [name for name in keys["to_fit"] if name not in flags]
    changed = validated(keys | flags, "").with_steps_scaled_from(recipe)
    sweep_runs(changed)
    return _anchored(changed, Path(), only=flags.keys())


def left_to_the_clock(recipe: Recipe, flags: dict[str, Any]) -> Recipe:
    """With `minutes`, the counts that no flag names become upper limits."""
    if not recipe.minutes:
        return recipe
    # The runs of a sweep can be compared only on the same test images.
    keys = ("epochs", "train_examples", *(() if recipe.sweep else ("examples",)))
    counts = [key for key in keys if flags.get(key) is None]
    return recipe.model_copy(update={"to_fit": sorted({*counts, *(recipe.to_fit or ())})})


def _anchored(
    recipe: Recipe, folder: Path | None, only: Any = ("data", "model", "weights", "feature_model")
) -> Recipe:
    """Makes paths absolute, so that the stored recipe works from any folder."""

    def absolute(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: absolute(name, each) for name, each in value.items()}
        is_name = value in _NAMES.get(key, ())
        if folder is None or key not in only or not isinstance(value, str) or is_name:
            return value
        path = folder / Path(value).expanduser()
        return str(path.resolve()) if path.exists() else value

    keys = (*_NAMES, "method_options", "with_method")
    paths = {key: absolute(key, getattr(recipe, key)) for key in keys if key in recipe.stated()}
    sweep = recipe.sweep and {
        key: [absolute(key, value) for value in values] for key, values in recipe.sweep.items()
    }
    return recipe.model_copy(update={**paths, "sweep": sweep})
