"""The table of `benchmarks.comparison`, from its results alone."""

from collections import defaultdict
from typing import Any

import numpy as np

from benchmarks.markdown import markdown_table, percent
from training.reporting.pairing import paired

TWINS = {"gbn-hardened": "plain-twin", "gbn-fast": "fast"}


def comparison_table(results: dict[str, Any]) -> str:
    """Of the newest suite version in them. A row is the mean over its seeds."""
    keys = [key.split("/") for key in results if key.startswith("test/")]
    version, runs = max(int(key[1]) for key in keys), defaultdict(list)
    for key in filter(lambda key: int(key[1]) == version, keys):
        runs[key[2]].append(results["/".join(key)])
    # Seeds by norms by images.
    survives = {
        name: np.array([list(map(list, run["survives"].values())) for run in seeds]) == "1"
        for name, seeds in runs.items()
    }
    unions = {name: each.all(1).mean(0) for name, each in survives.items()}
    ranked = sorted(runs, key=lambda name: -unions[name].mean())

    def p_value(name: str, other: str | None) -> str:
        if other not in unions or other == name:
            return ""
        return f"{paired(unions[other], unions[name]).p_value:.2g}"

    rows = []
    for name in ranked:
        clean = np.mean([run["clean"] for run in runs[name]])
        shares = (clean, *survives[name].mean((0, 2)), unions[name].mean())
        tests = (p_value(name, other) for other in (ranked[0], TWINS.get(name)))
        by_seed = ", ".join(map(percent, survives[name].all(1).mean(1)))
        rows.append([f"`{name}`", *map(percent, shares), by_seed, *tests])
    norms = runs[ranked[0]][0]["survives"]
    judge = f"`standard` {version}, {len(unions[ranked[0]])} images"
    headers = [judge, "Clean", *norms, "Union", "By seed", "p, against the best", "p, its twin"]
    return markdown_table(headers, rows)
