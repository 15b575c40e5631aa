"""A recipe with a `[sweep]` table stands for one run for each combination of its values."""

import itertools
import math
import re
from collections.abc import Container
from pathlib import PurePath
from typing import Any

from gbn_core.errors import InputError
from gbn_core.migrations import former_values
from training.recipes.schema import Recipe
from training.recipes.validation import validated
from training.recipes.variants import variant_for

MOST_RUNS = 1000
LONGEST_NAME = 80


def sweep_runs(recipe: Recipe, folders: Container[str] = ()) -> dict[str, Recipe]:
    """Each run's recipe, by the name of its folder. `folders` names those that exist."""
    sweep = recipe.sweep or {}
    if "sweep" in sweep:
        raise InputError("A sweep cannot list sweeps. Take `sweep` out of its table.")
    count = math.prod(map(len, sweep.values()))
    if count > MOST_RUNS:
        raise InputError(f"The sweep has {count:,} runs. List values for at most {MOST_RUNS:,}.")
    runs = {}
    for number, values in enumerate(itertools.product(*sweep.values()), 1):
        chosen = dict(zip(sweep, values, strict=True))
        names = _folder_names(f"{number:0{len(str(count))}}", chosen)
        name = next((each for each in names if each in folders), names[0])
        method = validated({"method": chosen.get("method", recipe.method)}, "In the sweep, ").method
        variant = variant_for(recipe, method)
        keys = variant.stated("sweep")
        runs[name] = validated(keys | chosen, "In the sweep, ").with_steps_scaled_from(variant)
    return runs


def _folder_names(number: str, chosen: dict[str, Any]) -> list[str]:
    """Today's name for a run, and then any that an older release may have given it."""
    spellings = (
        [f"{key}={_plain(each)}" for each in (value, *former_values(key, value))]
        for key, value in chosen.items()
    )
    return ["-".join([number, *parts])[:LONGEST_NAME] for parts in itertools.product(*spellings)]


def _plain(value: Any) -> str:
    """Safe in a file's name on any system."""
    text = PurePath(value).name if isinstance(value, str) else str(value)
    return "+".join(re.findall(r"[A-Za-z0-9_.-]+", text)).strip(".")
