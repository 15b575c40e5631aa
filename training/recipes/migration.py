"""Opens recipes of format 1, which chose nothing."""

from typing import Any

from gbn_core.pixels import FULL_DECODE_CROP
from training.recipes.schema import FORMAT


def from_format_1(keys: dict[str, Any], has_run: bool) -> dict[str, Any]:
    """A run that exists also keeps the rules by which its data was read and split."""
    added = {"choose": False, "resize": FULL_DECODE_CROP, "data_rules": 1 if has_run else 2}
    keys = added | keys | {"format": FORMAT}
    if keys.get("method") == "ramp" and isinstance(options := keys.get("method_options", {}), dict):
        keys["method_options"] = {"projection": True} | options
    return keys
