"""Reads, overrides and writes recipes. It imports no TensorFlow."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

import pydantic
import tomli_w

from export.commands import UsageError
from training.formats import require_known_format
from training.recipes.schema import ARCHITECTURES, FORMAT, NORMS, Recipe

__all__ = ["Recipe", "from_toml", "overridden", "packaged_names", "read_recipe", "to_toml"]

MOST_BYTES = 2**20
_FOLDER = Path(__file__).parent


def packaged_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def read_recipe(name: str | Path) -> Recipe:
    """A packaged recipe or a TOML file. Paths in a file are relative to its folder."""
    is_packaged = name in packaged_names()
    path = _FOLDER / f"{name}.toml" if is_packaged else Path(name)
    if path.suffix == ".keras" or path.is_dir():
        raise UsageError(
            f"{path} is not a recipe. Give a model with --model, and images with --data."
        )
    if not path.is_file():
        raise UsageError(
            f"There is no recipe {name}. Give a TOML file or one of {', '.join(packaged_names())}."
        )
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB, the limit for a recipe. Give a TOML file.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return _anchored(from_toml(text, str(path)), None if is_packaged else path.parent)


def from_toml(text: str, source: str) -> Recipe:
    try:
        keys = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{source} is not valid TOML ({error}). Correct it.") from error
    require_known_format(source, keys.get("format", FORMAT), FORMAT)
    return _validated(keys, f"In {source}, ")


def to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(recipe.model_dump(exclude_none=True))


def overridden(recipe: Recipe, flags: dict[str, Any]) -> Recipe:
    """Naming any radius replaces the whole threat model, and step sizes follow their radius."""
    keys = recipe.model_dump(exclude_none=True)
    flags = {name: value for name, value in flags.items() if value is not None}
    if flags.keys() & NORMS:
        keys = {name: value for name, value in keys.items() if name not in NORMS}
    if flags.get("method", recipe.method) != recipe.method:
        del keys["method_options"]
    changed = _validated(keys | flags, "")
    if recipe.step_sizes and changed.radii != recipe.radii:
        sizes = {
            norm: size * changed.radii[norm] / recipe.radii[norm]
            for norm, size in recipe.step_sizes.items()
            if norm in changed.radii and norm in recipe.radii
        }
        changed = changed.model_copy(update={"step_sizes": sizes})
    return _anchored(changed, Path(), only=flags.keys())


def _anchored(
    recipe: Recipe, folder: Path | None, only: Any = ("data", "model", "feature_model")
) -> Recipe:
    """Makes paths absolute, so that the stored recipe works from any folder."""

    def absolute(key: str, value: Any) -> Any:
        is_name = value in {"data": ("mnist-sample",), "model": ARCHITECTURES}.get(key, ())
        if folder is None or key not in only or not isinstance(value, str) or is_name:
            return value
        path = folder / Path(value).expanduser()
        return str(path.resolve()) if path.exists() else value

    options = {key: absolute(key, value) for key, value in recipe.method_options.items()}
    paths = {key: absolute(key, getattr(recipe, key)) for key in ("data", "model")}
    return recipe.model_copy(update={**paths, "method_options": options})


def _validated(keys: dict[str, Any], place: str) -> Recipe:
    try:
        return Recipe.model_validate(keys)
    except pydantic.ValidationError as error:
        raise UsageError(f"{place}{_explain(error.errors())}") from error


def _explain(problems: list[Any]) -> str:
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    key = str(problem["loc"][0]) if problem["loc"] else ""
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(key.lower(), Recipe.model_fields, n=1, cutoff=0)
        return f"the key `{key}` is unknown. Did you mean `{nearest[0]}`?"
    if problem["type"] == "value_error":
        text = f"{key} {problem['ctx']['error']}".strip()
        return text + ("?" if "did you mean" in text else ".")
    if key == "steps":
        return "steps must be a positive integer, or a table of them for l1, l2 and linf."
    return f"{key} {problem['msg'].removeprefix('Input ')}; got {problem['input']!r:.80}."
