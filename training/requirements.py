"""`--require NAME=FRACTION`: a gate for CI."""

import argparse
from typing import Any

from gbn_cli.commands import Failure
from gbn_core.errors import InputError
from gbn_core.names import NORMS

NAMES = ("clean", "union", *NORMS, "certified")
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
    measured = ["clean", "certified", *(["union", *norms] if is_attacked else [])]
    for name, _ in wanted:
        if name not in measured:
            raise InputError(
                f"--require {name} needs a figure that this evaluation does not give. It gives "
                f"{', '.join(measured)}."
            )


def enforce(wanted: list[tuple[str, float]], report: dict[str, Any], black_box: bool) -> None:
    """No figure passes if it may be far too high, or if the model is of no use."""
    unmet = []
    for name, least in wanted:
        share = report["norms"][name]["accuracy"] if name in NORMS else report[name]
        if name == "certified":
            if share is None:
                unmet.append("nothing is certified, because the model has no proof")
                continue
            share = share["union"]
        if share < least:
            unmet.append(f"{name} is {share:.4g}, below the required {least:g}")
    if wanted and (doubt := _doubt(report, black_box)):
        unmet.append(f"--require passes no figure of this report, because {doubt}")
    if unmet:
        raise Failure(f"{'; '.join(unmet)}.", UNMET)


def _doubt(report: dict[str, Any], black_box: bool) -> str | None:
    if report["names_one_class"]:
        return "the model names one class for nearly everything"
    if any(each["lacking"] == "time" for each in report["untried"]):
        count = report["unattacked"]
        never = f", with {count} images that were not attacked" if count else ""
        return f"time ran out{never}. Repeat the command to go on"
    if not report["is_complete"] and not (report["is_black_box"] and black_box):
        return "some attacks of the suite could not run or had no gradient, as its warnings explain"
    return None
