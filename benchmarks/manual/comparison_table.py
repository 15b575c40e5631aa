"""The table of `benchmarks.methods.attack`, from its results alone."""

import numpy as np

from benchmarks.manual.markdown import markdown_table, percent
from benchmarks.measurements import Json, grouped
from training.reporting.pairing import paired


def comparison_table(results: Json) -> str:
    """From figures by `METHOD/SEED`. A row is the mean over its seeds."""
    runs = {name: list(seeds.values()) for name, seeds in grouped(results).items()}
    # Seeds by norms by images.
    survives = {
        name: np.array([list(map(list, run["survives"].values())) for run in seeds]) == "1"
        for name, seeds in runs.items()
    }
    unions = {name: each.all(1).mean(0) for name, each in survives.items()}
    ranked = sorted(runs, key=lambda name: -unions[name].mean())
    best = ranked[0]
    rows = []
    for name in ranked:
        clean = np.mean([run["clean"] for run in runs[name]])
        shares = (clean, *survives[name].mean((0, 2)), unions[name].mean())
        p_value = f"{paired(unions[best], unions[name]).p_value:.2g}" if name != best else ""
        by_seed = ", ".join(map(percent, survives[name].all(1).mean(1)))
        rows.append([f"`{name}`", *map(percent, shares), by_seed, p_value])
    heading = f"`standard` {results['settings']['suites']['standard']}, {len(unions[best])} images"
    headings = [heading, "Clean", *runs[best][0]["survives"], "Union", "Union by seed", "p"]
    return markdown_table(headings, rows)
