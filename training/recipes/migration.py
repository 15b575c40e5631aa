"""Opens recipes of format 1, which chose nothing."""

from typing import Any

from gbn_core.pixels import FULL_DECODE_CROP
from training.recipes.schema import FORMAT, Recipe


def from_format_1(keys: dict[str, Any], has_run: bool) -> dict[str, Any]:
    """A run that exists also keeps the rules by which its data was read and split."""
    kept = {"resize": FULL_DECODE_CROP, "data_rules": 1} if has_run else {}
    return {"choose": False, **kept, **keys, "format": FORMAT}


def method_options_of(recipe: Recipe) -> dict[str, Any]:
    """In the runs and sweeps that were begun with format 1, RAMP blends however short they are."""
    blends = recipe.method == "ramp" and recipe.data_rules == 1
    return ({"projection": True} if blends else {}) | recipe.method_options
