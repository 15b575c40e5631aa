"""`--require NAME=FRACTION`: a gate for CI."""

import argparse
from typing import Any

from gbn_cli.commands import Failure
from gbn_core.errors import InputError
from gbn_core.names import NORMS

NAMES = ("clean", "union", *NORMS)
UNMET = 3


def requirement(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        least = float(value)
    except ValueError:
        least = -1.0
    if name not in NAMES or not 0 <= least <= 1:
        raise argparse.ArgumentTypeError(
            f"must be like union=0.4, with one of {', '.join(NAMES)} and a fraction from 0 to 1; "
            f"got {text}"
        )
    return name, least


def require_measurable(wanted: list[tuple[str, float]], norms: Any, is_attacked: bool) -> None:
    measured = ["clean", *(["union", *norms] if is_attacked else [])]
    for name, _ in wanted:
        if name not in measured:
            raise InputError(
                f"--require {name} needs a figure that this evaluation does not give. It gives "
                f"{', '.join(measured)}."
            )


def enforce(wanted: list[tuple[str, float]], report: dict[str, Any]) -> None:
    """An image that time left without any attack does not help to pass."""
    unproven, unmet = report["unattacked"], []
    for name, least in wanted:
        share = report["norms"][name]["accuracy"] if name in NORMS else report[name]
        count = round(share * report["examples"]) - (0 if name == "clean" else unproven)
        if (shown := max(count, 0) / report["examples"]) < least:
            unmet.append(f"{name} is {shown:.4g}, below the required {least:g}")
    if unmet:
        reason = f", without the {unproven} images that were not attacked" if unproven else ""
        raise Failure(f"{'; '.join(unmet)}{reason}.", UNMET)
