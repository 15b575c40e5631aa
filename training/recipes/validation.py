"""Checks a recipe's keys, and explains the first mistake."""

import difflib
from typing import Any, get_args

import pydantic

from gbn_core.errors import InputError
from training.recipes.schema import Recipe, ScheduleName


def validated(keys: dict[str, Any], place: str) -> Recipe:
    try:
        return Recipe.model_validate(keys)
    except pydantic.ValidationError as error:
        raise InputError(f"{place}{_explain(error.errors())}") from error


def _explain(problems: list[Any]) -> str:
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    key = str(problem["loc"][0]) if problem["loc"] else ""
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(key.lower(), Recipe.model_fields, n=1, cutoff=0)
        return f"the key `{key}` is unknown. Did you mean `{nearest[0]}`?"
    if problem["type"] == "value_error":
        text = f"{key} {problem['ctx']['error']}".strip()
        return text + ("?" if "did you mean" in text else ".")
    if key == "sweep":
        return "sweep must be a table that gives each of its keys a list of values, not empty."
    if key in ("mean", "std"):
        return f"{key} must be a number, or a list of one for each channel."
    if key == "schedule":
        names = ", ".join(get_args(ScheduleName))
        return f"schedule must be one of {names}, or a list of [epoch, factor] points."
    if key == "with_method":
        return "with_method must hold a table of keys for each method, as in [with_method.msd]."
    if key == "steps":
        return "steps must be a positive integer, or a table of them for l1, l2 and linf."
    return f"{key} {problem['msg'].removeprefix('Input ')}; got {problem['input']!r:.80}."
