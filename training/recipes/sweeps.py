"""A recipe with a `[sweep]` table stands for one run for each combination of its values."""

import itertools
import math
import re
from pathlib import PurePath
from typing import Any

from gbn_core.errors import InputError
from training.recipes.schema import Recipe
from training.recipes.validation import validated

MOST_RUNS = 1000
LONGEST_NAME = 80


def sweep_runs(recipe: Recipe) -> dict[str, Recipe]:
    """Each run's recipe, by the name of its folder."""
    sweep, keys = recipe.sweep or {}, recipe.model_dump(exclude={"sweep"}, exclude_none=True)
    if "sweep" in sweep:
        raise InputError("A sweep cannot list sweeps. Take `sweep` out of its table.")
    count = math.prod(map(len, sweep.values()))
    if count > MOST_RUNS:
        raise InputError(f"The sweep has {count:,} runs. List values for at most {MOST_RUNS:,}.")
    runs = {}
    for number, values in enumerate(itertools.product(*sweep.values()), 1):
        chosen = dict(zip(sweep, values, strict=True))
        label = "-".join(f"{key}={_plain(value)}" for key, value in chosen.items())
        name = f"{number:0{len(str(count))}}-{label}"[:LONGEST_NAME]
        is_other_method = chosen.get("method", recipe.method) != recipe.method
        merged: dict[str, Any] = keys | ({"method_options": {}} if is_other_method else {}) | chosen
        runs[name] = validated(merged, "In the sweep, ").with_steps_scaled_from(recipe)
    return runs


def _plain(value: Any) -> str:
    """Safe in a file's name on any system."""
    text = PurePath(value).name if isinstance(value, str) else str(value)
    return "+".join(re.findall(r"[A-Za-z0-9_.-]+", text)).strip(".")
